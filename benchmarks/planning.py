"""`python -m benchmarks.planning`: `difflab run mpc`, and the same iLQR with MuJoCo's steps and differences."""

import functools
import statistics
from typing import Any

import mujoco.rollout
import numpy as np
import torch
import tyro
from torch import Tensor

import difflab as dl
from difflab.controllers import ILQR
from difflab.examples import mpc


class OnMujoco(ILQR):
    """For a robot without quaternions."""

    def __init__(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._model, self._data = model, mujoco.MjData(model)
        self._pool = mujoco.rollout.Rollout(nthread=0)

    def step(self, state: dl.State, action: Tensor, parameters: object) -> dl.State:
        starts = np.c_[np.zeros(len(action)), state.qpos.numpy(), state.qvel.numpy()]
        held = action.numpy()[:, None].repeat(mpc.SUBSTEPS, 1)
        ends = self._pool.rollout(self._model, self._data, starts, held)[0][:, -1, 1:]
        qpos, qvel = torch.from_numpy(ends).chunk(2, 1)
        return state.replace(qpos=qpos, qvel=qvel, clock=state.clock + 1)

    def linearise(self, state: dl.State, action: Tensor, parameters: object) -> tuple[Tensor, ...]:
        """One-sided differences of each timestep, joined by the chain rule."""
        m, data, n = self._model, self._data, 2 * self._model.nv
        each_A, each_B = np.empty((mpc.SUBSTEPS, len(action), n, n)), np.empty((mpc.SUBSTEPS, len(action), n, m.nu))
        for row, point in enumerate(zip(state.qpos.numpy(), state.qvel.numpy(), action.numpy(), strict=True)):
            data.qpos, data.qvel, data.ctrl = point
            for substep in range(mpc.SUBSTEPS):
                mujoco.mjd_transitionFD(m, data, 1e-7, False, each_A[substep, row], each_B[substep, row], None, None)
                mujoco.mj_step(m, data)
        A, B = each_A[0], each_B[0]
        for later_A, later_B in zip(each_A[1:], each_B[1:], strict=True):
            A, B = later_A @ A, later_A @ B + later_B
        return torch.from_numpy(A), torch.from_numpy(B)


def main(seeds: int = 3) -> None:
    """On one thread. Each figure of time is the median over the seeds."""
    torch.set_num_threads(1)
    for problem in (mpc.CartPole(), mpc.Cheetah()):
        for name, kind in (("difflab", ILQR), ("MuJoCo", functools.partial(OnMujoco, problem.model()))):
            runs = [mpc.control(problem, mpc.Options(seed=seed), kind) for seed in range(seeds)]
            share = statistics.median(statistics.fmean(run["planned"]) / mpc.DT for run in runs)
            longest = statistics.median(max(run["planned"]) for run in runs)
            print(
                f"{problem.name}, by {name}: {share:.2f} of real time. The longest plan takes {1e3 * longest:.0f} ms."
            )
            for run in runs:
                print(" ", problem.judge(np.array(run["qpos"]))[2])


if __name__ == "__main__":
    tyro.cli(main)
