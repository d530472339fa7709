"""`python -m benchmarks.calls`: what a call costs besides its stages, as ratios. The lower, the better."""

from collections.abc import Callable
from pathlib import Path

import gymnasium
import mujoco
import taichi as ti
import torch

import difflab as dl
from benchmarks import measure
from difflab.simulators import Articulated

_CALLS, _STEPS, _PAIRS = 300, 1000, 15


def _ratio(job: measure.Job, reference: measure.Job, pairs: int = _PAIRS) -> str:
    job(), reference()
    base, own, ratio = measure.race(reference, job, pairs)
    return f"{ratio:.2f} ({1e3 * own:.2f} against {1e3 * base:.2f} ms)"


def single_steps() -> None:
    mujoco.set_mju_user_warning(lambda message: None)
    model = mujoco.MjModel.from_xml_path(str(Path(gymnasium.__file__).parent / "envs/mujoco/assets/half_cheetah.xml"))
    robot, data, actions = Articulated(model), mujoco.MjData(model), 2 * torch.rand(_CALLS, 1, model.nu) - 1
    tensors, arrays = actions.unbind(), list(actions[:, 0].double().numpy())

    def ours() -> measure.Result:
        state = robot.initial_state()
        for action in tensors:
            state = robot(state, action)
        return []

    def theirs() -> measure.Result:
        mujoco.mj_resetData(model, data)
        for action in arrays:
            data.ctrl = action
            mujoco.mj_step(model, data)
        return []

    print(f"{_CALLS} calls of the cheetah, over mj_step: {_ratio(ours, theirs)}")


@dl.stage
def swing(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    rate = now.rate + p.dt * (p.action[0] - 9.8 * ti.sin(now.angle))
    next.angle, next.rate = now.angle + p.dt * rate, rate


def rollout_options() -> None:
    pendulum = dl.Simulator(state={"angle": 1.0, "rate": 0.0}, stages=[swing], action_size=1, dt=0.01)
    actions = torch.zeros(_STEPS, 1, 1, requires_grad=True)

    def job(clip: float | None = None, until: Callable[[dl.State], torch.Tensor] | None = None) -> measure.GradientJob:
        def loss() -> torch.Tensor:
            path = dl.rollout(pendulum, pendulum.initial_state(), _STEPS, actions=actions, clip=clip, until=until)
            return path.angle.square().mean()

        return measure.GradientJob(loss, [actions])

    plain, bounded = job(), job(until=lambda state: state.angle.abs() > 3)
    print(f"A pendulum's gradient with clip=, over one without: {_ratio(job(clip=0.01), plain)}")
    print(f"With until=: {_ratio(bounded, plain)}; and with no gradient: {_ratio(bounded.forward, plain.forward)}")


if __name__ == "__main__":
    single_steps()
    rollout_options()
