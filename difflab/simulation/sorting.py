"""Runs a rollout with its elements in the order that the simulator's `sort` hook asks for."""

from collections.abc import Mapping

from torch import Tensor

from difflab.program.state import State, fields_of
from difflab.simulation.dynamics import Dynamics

Orders = Mapping[str, Tensor]  # for a field or a derived parameter, the element to put in each place: (batch, n)

_FEWEST_SUBSTEPS = 16  # that repay the copies


def orders_for(sim: Dynamics, state: State, steps: int) -> Orders:
    found = sim.sort(state) if steps * sim.substeps >= _FEWEST_SUBSTEPS and sim._may_sort() else None
    if found is None:
        return {}
    keys, names = found
    for name, field in fields_of(state).items():
        if name in names and field.shape[:2] != keys.shape:
            raise ValueError(
                f"sort() gives keys of shape {tuple(keys.shape)}, but {name} has shape {tuple(field.shape)}. "
                "It needs one key for each environment and element."
            )
    return dict.fromkeys(names, keys.argsort(dim=1, stable=True))


def sorted_by(orders: Orders, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each of `arrays` has a leading axis of 1 or the batch."""
    return {name: _taken(array, orders[name], 1) if name in orders else array for name, array in arrays.items()}


def restored(orders: Orders, frames: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`frames` have time first."""
    places = next(iter(orders.values())).argsort(dim=1) if orders else None
    return {
        name: kept if places is None or name not in orders else _taken(kept, places, 2) for name, kept in frames.items()
    }


def _taken(array: Tensor, order: Tensor, axis: int) -> Tensor:
    shape = (*array.shape[: axis - 1], *order.shape, *array.shape[axis + 1 :])
    return array.expand(shape).gather(axis, order.view(*order.shape, *[1] * (array.dim() - axis - 1)).expand(shape))
