"""A loss and its gradient for every built-in simulator and renderer, on the scenes of their contracts."""

import functools
import importlib
import itertools
from pathlib import Path

import torch

from difflab.program.state import fields_of
from tests.contract import ImageContract, SimulatorContract
from tests.simulators.articulated import test_contract

ROOT = Path(__file__).parents[2]


class Heap(test_contract.Contract):
    """Meshes and other convex shapes on a height field and on each other, as islands, with noslip."""

    kinds = 'type="mesh" mesh="gem"', 'type="box" size="0.05 0.04 0.04"', 'type="cylinder" size="0.05 0.04"'
    bodies = "".join(
        f'<body pos="{0.3 * column} {0.01 * level} {0.05 + 0.07 * level}" euler="3 5 {20 * level}">'
        f"<freejoint/><geom {kind}/></body>"
        for column, pair in enumerate(itertools.product(kinds, repeat=2))
        for level, kind in enumerate(pair)
    )
    xml = f"""
    <mujoco>
      <option noslip_iterations="3"/>
      <asset>
        <mesh name="gem" scale="0.01 0.01 0.01" vertex="5 0 -4  -3 5 -4  -3 -5 -4  4 1 4  -4 4 4  -3 -4 4  0 6 0"/>
        <hfield name="hill" nrow="2" ncol="3" size="0.5 0.5 0.03 0.1" elevation="0 1 2 3 4 6"/>
      </asset>
      <worldbody>
        <geom type="hfield" hfield="hill"/><geom type="plane" size="1 1 1" pos="0 0 0.011"/>{bodies}
      </worldbody>
    </mujoco>"""


def built_ins(device="cpu"):
    """Each takes a batch and a number of steps."""
    return {
        name: functools.partial(_simulate if isinstance(contract, SimulatorContract) else _render, contract, device)
        for name, contract in contracts().items()
    }


def contracts():
    """By names such as "mpm.TestFlat"."""
    found = {"articulated.Heap": Heap()}
    for file in sorted(
        file for folder in ("simulators", "vision") for file in (ROOT / "tests" / folder).rglob("test_*.py")
    ):
        module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
        topic = file.parent.name if file.stem == "test_contract" else file.stem.removeprefix("test_")
        for name, contract in vars(module).items():
            if name.startswith("Test") and issubclass(contract, SimulatorContract | ImageContract):
                found[f"{topic}.{name}"] = contract()
    return found


def _simulate(contract, device, batch, steps):
    torch.manual_seed(0)
    sim, contract.steps = contract.make(dtype=torch.float32, device=device), steps
    given = {
        **fields_of(sim.initial_state(**contract.start(sim, batch))),
        "actions": contract.actions(sim, batch)[:steps].to(device),
    }
    parameters = {name: value for name, value in sim.parameter_values().items() if value.is_floating_point()}
    contract.outcome(sim, given | parameters)


def _render(contract, device, batch, steps):
    torch.manual_seed(0)
    leaves = [tensor.to(device, torch.float32).requires_grad_() for tensor in contract.inputs()]
    contract.loss(contract.make(dtype=torch.float32, device=device)(*leaves)).backward()
