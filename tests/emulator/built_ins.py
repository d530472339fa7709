"""A loss and its gradient for every built-in simulator and renderer, on the scenes of their contracts."""

import functools
import importlib
from pathlib import Path

import torch

from difflab.program.state import fields_of
from tests.contract import ImageContract, SimulatorContract

ROOT = Path(__file__).parents[2]


def built_ins():
    """Each takes a batch and a number of steps."""
    return {
        name: functools.partial(_simulate if isinstance(contract, SimulatorContract) else _render, contract)
        for name, contract in contracts().items()
    }


def contracts():
    """By names such as "mpm.TestFlat"."""
    found = {}
    for file in sorted(
        file for folder in ("simulators", "vision") for file in (ROOT / "tests" / folder).rglob("test_*.py")
    ):
        module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
        topic = file.parent.name if file.stem == "test_contract" else file.stem.removeprefix("test_")
        for name, contract in vars(module).items():
            if name.startswith("Test") and issubclass(contract, SimulatorContract | ImageContract):
                found[f"{topic}.{name}"] = contract()
    return found


def _simulate(contract, batch, steps):
    torch.manual_seed(0)
    sim, contract.steps = contract.make(dtype=torch.float32, device="cpu"), steps
    given = {
        **fields_of(sim.initial_state(**contract.start(sim, batch))),
        "actions": contract.actions(sim, batch)[:steps],
    }
    parameters = {name: value for name, value in sim.parameter_values().items() if value.is_floating_point()}
    contract.outcome(sim, given | parameters)


def _render(contract, batch, steps):
    torch.manual_seed(0)
    leaves = [tensor.float().requires_grad_() for tensor in contract.inputs()]
    contract.loss(contract.make(dtype=torch.float32, device="cpu")(*leaves)).backward()
