"""Find waves of real water that make a CNN see something else for a whole clip.

The tank is 256 mm wide and 60 mm deep. With --paddles, a controller makes the waves in still water.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import tyro
from PIL import Image
from torch import Tensor

from difflab import cli
from difflab.attacks.conditions import Conditions
from difflab.attacks.victims import Victim, judged_by_all
from difflab.attacks.water import frames_in
from difflab.attacks.waves import DrivenWaves, FreeWaves
from difflab.controllers import Periodic
from difflab.drawing import panels
from difflab.examples import CAT
from difflab.experiments import attack, run_folder
from difflab.experiments.experiment import Metrics
from difflab.optimisation import held_out
from difflab.simulators import Tank
from difflab.vision.ripples import shuffled

SHARE, TILTED_SHARE, TESTED_TILT = 0.9, 0.7, math.radians(5)
PADDLES, PADDLE_RADIUS, LEAD_STEPS, HIGHEST_FREQUENCY = 1024, 3.0, 20, 28.0  # the last in Hz


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.Options):
    iterations: int = 460
    learning_rate: float = 0.01
    confidence: float = 0.8
    """The probability of the target, in every frame, at which to stop early."""
    duration: float = 0.3
    """Of the clip, in seconds. It has a frame every 0.01 s."""
    tilt: float = 6.0
    """Train for a camera that leans by up to so many degrees."""
    paddles: tyro.conf.FlagCreatePairsOff[bool] = False
    """Start from still water, and learn how to work 1,024 paddles."""

    def check(self) -> None:
        super().check()
        if not 0.01 <= self.duration <= 10:
            raise ValueError(f"--duration is in seconds, from 0.01 to 10, not {self.duration}.")
        if not 0 <= self.tilt <= 45:
            raise ValueError(f"--tilt is in degrees, from 0 to 45, not {self.tilt}.")


class TankAttack(attack.Attack):
    frame_rate = 10
    outputs = ("heights.npy", "clip.mp4")

    def __init__(self, options: Options) -> None:
        tank = Tank(attack.SIZE, paddles=PADDLES * options.paddles, paddle_radius=PADDLE_RADIUS, device=options.device)
        super().__init__(options, tank, CAT, has_bystander=True)
        frames, conditions = frames_in(options.duration, tank, photos=1), Conditions(math.radians(options.tilt))
        if options.paddles:
            period = LEAD_STEPS + frames
            harmonics = round(HIGHEST_FREQUENCY * period * tank.dt)
            self.policy = Periodic(PADDLES, period, harmonics, action_range=(-4e-4, 4e-4)).to(self.device)
            with torch.no_grad():
                for weight in self.policy.parameters():
                    weight.mul_(0.1)  # so that the first waves are gentle
            self.aim(DrivenWaves(tank, self.limits, self.policy), LEAD_STEPS, frames, conditions=conditions)
        else:
            waves = FreeWaves(tank, self.limits, photos=1, seed=options.seed)
            self.amplitudes = waves.amplitudes
            self.aim(waves, 0, frames, conditions=conditions)

    def share(self, victims: Sequence[Victim], clip: Tensor, tilt: float = 0.0) -> float:
        """Of the frames that fool. A camera that leans does so in another direction for each."""
        fooled = 0
        for frame, surface in enumerate(clip):
            turn = math.tau * frame / len(clip)
            image = self.camera(surface, parameters={"tilt": [tilt * math.cos(turn), tilt * math.sin(turn)]})
            fooled += int(judged_by_all(victims, image, self.only).fooled)
        return fooled / len(clip)

    def measure(self) -> Metrics:
        clip = self.clip_from()
        metrics = {
            **self.describe(clip),
            "tilted_share": self.share(self.victims, clip, TESTED_TILT),
            "random_share": self.share(self.victims, shuffled(clip, held_out(self.seed))),
        }
        for name, other in self.bystanders.items():
            metrics["unseen_model"] = {"name": name, "share": self.share([other], clip)}
        return metrics

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        sentence = (
            f"Under flat water the classifier sees '{after['flat_water_class']}'. Under these waves it is fooled in "
            f"{after['share']:.0%} of the frames (target: {SHARE:.0%}), and in {after['tilted_share']:.0%} with the "
            f"camera tilted 5° (target: {TILTED_SHARE:.0%}). Random waves of the same spectrum fool it in "
            f"{after['random_share']:.0%}."
        )
        if other := after.get("unseen_model"):
            sentence += f" {other['name']}, which was not attacked, is fooled in {other['share']:.0%}."
        if not after["within_limits"]:
            sentence += " The waves are steeper or finer than the limits allow."
        return after["share"] >= SHARE and after["tilted_share"] >= TILTED_SHARE and after["within_limits"], sentence

    def frames(self) -> Iterator[Image.Image]:
        return (self.panel(picture, self.caption(picture)) for picture in map(self.picture_of, self.clip_from()))

    def save(self, folder: Path) -> None:
        clip = self.clip_from()
        run_folder.write_array(folder / "heights.npy", clip[:, 0])
        panels.save_video(map(self.picture_of, clip), folder / "clip.mp4", round(1 / self.waves.sim.dt), hold=False)


if __name__ == "__main__":
    cli.run_script(TankAttack)
