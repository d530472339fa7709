"""Train a small CNN inside a coarse fluid solver, so that it follows one four times as fine (Um et al., 2020)."""

import dataclasses
from collections.abc import Iterator

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import softshrink

import difflab as dl
from difflab import arguments, cli
from difflab.drawing import panels, plots
from difflab.experiments import experiment
from difflab.optimisation import held_out
from difflab.simulators import Fluid

_FINER, _LONGER, _UNSEEN, _BATCH = 4, 4, 8, 4  # the true grid; the test's rollouts; flows; flows
_SPEED, _VISCOSITY, _EDDY = 0.25, 0.005, 10  # on the coarse grid: the root mean square, and a wavelength in cells
_FASTEST = 0.9  # along an axis. No true flow is as fast, and a network that has yet to learn is braked there.
_UNRELATED = 0.5  # an error at which the coarse flow no longer follows the fine one


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 300
    learning_rate: float = 0.01
    size: int = 32
    """The coarse grid's side."""
    flows: int = 32
    """How many to learn from."""
    horizon: int = 12
    """The steps of a rollout in training. The test's are four times as long."""

    def check(self) -> None:
        super().check()
        arguments.count("--size", self.size, least=8, most=128)
        arguments.count("--flows", self.flows, most=1000)
        arguments.count("--horizon", self.horizon, most=100)


class Correction(nn.Module):
    """From the velocity to an acceleration. Advection's error is a product of velocities, so the layers multiply."""

    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.features = nn.Conv2d(2, 3 * width, 5, padding="same", padding_mode="circular", bias=False)
        self.gate = nn.Conv2d(3 * width, width, 1)
        self.output = nn.Conv2d(2 * width, 2, 5, padding="same", padding_mode="circular", bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, velocity: Tensor) -> Tensor:
        features = self.features(velocity.movedim(-1, 1) / _SPEED)
        a, b, c = features.chunk(3, dim=1)
        force: Tensor = self.output(torch.cat([a * b, c * self.gate(features.abs()).sigmoid()], dim=1))
        brake = 0.5 * softshrink(velocity, _FASTEST)
        return (0.02 * force.tanh().movedim(1, -1) - brake).flatten(1)


class Corrector(experiment.Experiment):
    decay, is_noisy, clip, frame_rate = 0.02, True, 1.0, 15

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.horizon, self.network = options.horizon, Correction()
        self.fluid = Fluid(options.size, viscosity=_VISCOSITY, actuated=True, substeps=2)
        self.register_buffer(
            "seen", true_flows(options.size, options.flows, _LONGER * self.horizon, None), persistent=False
        )
        unseen = true_flows(options.size, _UNSEEN, _LONGER * self.horizon, held_out(options.seed))
        self.register_buffer("unseen", unseen, persistent=False)

    def follow(self, truth: Tensor, is_corrected: bool = True) -> dl.Trajectory:
        start, policy = self.fluid.initial_state(velocity=truth[0]), self.network if is_corrected else None
        observe = (lambda state: state.velocity) if is_corrected else None
        return dl.rollout(self.fluid, start, len(truth) - 1, policy=policy, observe=observe)

    def loss(self, generator: torch.Generator) -> Tensor:
        seen = self.get_buffer("seen")
        flows, starts = (
            torch.randint(n, (_BATCH,), generator=generator) for n in (seen.shape[1], len(seen) - self.horizon)
        )
        truth = seen[starts + torch.arange(self.horizon + 1)[:, None], flows]
        return error(self.follow(truth).velocity, truth).log()

    def measure(self) -> experiment.Metrics:
        truth = self.get_buffer("unseen")
        corrected, plain = (self.follow(truth, is_corrected).velocity for is_corrected in (True, False))
        return {
            "error": float(error(corrected, truth)),
            "error_uncorrected": float(error(plain, truth)),
            "last_error": float(error(corrected[-2:], truth[-2:])),
            "last_error_uncorrected": float(error(plain[-2:], truth[-2:])),
        }

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        fall, steps = after["error_uncorrected"] / after["error"], _LONGER * self.horizon
        figure = f"Over {steps} steps of {_UNSEEN} unseen flows, the error fell {fall:.1f}-fold (target: 3)."
        if after["error"] >= _UNRELATED:
            return False, f"{figure} But it is still {after['error']:.0%} of the flow itself."
        return fall >= 3, figure

    def picture(self) -> Image:
        return list(self.frames())[-1]

    def frames(self) -> Iterator[Image]:
        truth = self.get_buffer("unseen")[:, :1]
        flows = {
            "coarse": self.follow(truth, False).velocity,
            "corrected": self.follow(truth).velocity,
            "fine, averaged": truth,
        }
        curls = {
            name: self.fluid.vorticity(self.fluid.initial_state(velocity=flow[:, 0])) for name, flow in flows.items()
        }
        reach = 0.7 * float(curls["fine, averaged"].abs().max())
        for step in range(len(truth)):
            maps = {name: plots.heat_map(curl[step], -reach, reach, "RdBu_r") for name, curl in curls.items()}
            yield panels.in_a_row(*(panels.captioned(m.resize((224, 224)), name) for name, m in maps.items()))


def error(found: Tensor, truth: Tensor) -> Tensor:
    """The root mean square after the first frame, over the truth's."""
    return ((found - truth)[1:].square().mean() / truth[1:].square().mean()).sqrt()


def true_flows(size: int, count: int, steps: int, generator: torch.Generator | None) -> Tensor:
    """Decaying turbulence on the fine grid, as the coarse one sees it: (steps + 1, count, size, size, 2)."""
    side = _FINER * size
    waves = torch.hypot(torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)) * _FINER * _EDDY
    noise = torch.fft.rfft2(torch.randn(count, side, side, generator=generator))
    stream = torch.fft.irfft2(noise * waves * torch.exp(-(waves**2)))
    velocity = torch.stack([stream.roll(-1, 2) - stream, stream - stream.roll(-1, 1)], dim=-1)
    velocity *= _SPEED * side / velocity.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    fluid, frames = Fluid(side, viscosity=_FINER * _VISCOSITY), []  # at the same speeds, it takes four times the steps
    state = fluid.initial_state(velocity=velocity)
    for step in range(steps + 1):
        state = dl.rollout(fluid, state, _FINER * (step > 0), every=_FINER)[-1]
        blocks = state.velocity.view(count, size, _FINER, size, _FINER, 2)
        frames.append(torch.stack([blocks[:, :, 0, :, :, 0].mean(3), blocks[:, :, :, :, 0, 1].mean(2)], dim=-1))
    return torch.stack(frames)


if __name__ == "__main__":
    cli.run_script(Corrector)
