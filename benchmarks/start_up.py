"""`python -m benchmarks.start_up` prints the seconds from `import difflab` to a first gradient, with torch imported."""

import os
import subprocess
import sys
import tempfile
import time

import torch

_SCENES = "walker", "smoke", "strider"


def _first_gradient(scene: str) -> None:
    import difflab as dl
    from difflab.controllers import MLP
    from difflab.simulators import MassSpring, RigidBodies, Smoke

    if scene == "smoke":
        smoke, velocity = Smoke(110, pressure_iterations=6), torch.zeros(110, 110, 2, requires_grad=True)
        dl.rollout(smoke, smoke.initial_state(velocity=velocity), 10).density.sum().backward()
    else:
        robot = (MassSpring if scene == "walker" else RigidBodies).from_scene(scene)
        policy = MLP(robot.observation_size, robot.action_size)
        dl.rollout(robot, robot.initial_state(), 10, policy=policy).x.sum().backward()


def main() -> None:
    for scene in _SCENES:
        with tempfile.TemporaryDirectory() as cache:
            command, names = [sys.executable, __file__, scene], os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": cache}
            names.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
            cold, *warm = (float(subprocess.check_output(command, env=names).split()[-1]) for _ in range(4))
        print(f"{scene}: {cold:.1f} s cold, and {min(warm):.2f} to {max(warm):.2f} s with a cache")


if __name__ == "__main__" and sys.argv[1:]:
    start = time.perf_counter()
    _first_gradient(sys.argv[1])
    print(time.perf_counter() - start)
elif __name__ == "__main__":
    main()
