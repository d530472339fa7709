"""`Fluid`: the arguments and checks around the Navier-Stokes equations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import elements, grids
from difflab.simulators.fluid import derived, limits, solids, step
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.sides import Side, sides_of
from difflab.simulators.fluid.wind import DEFICIT, deficit_for, follows_first_flow, side_cells

_TOLERANCES = {torch.float32: 1e-6, torch.float64: 1e-11}
_FINEST = {torch.float32: 1e-6, torch.float64: 1e-14}  # below these, rounding keeps a solve from converging
_TINY = {torch.float32: 1e-36, torch.float64: 1e-300}  # the least sizes whose inverses are safe
_BLOW_UP = 1e29  # a density may be in any units, and a speed has an alarm of its own


class Fluid(dl.Simulator):
    """An incompressible fluid, with viscosity and solids, that carries a density. Its own mass is 1 in each cell.

    Lengths are in cells and times in steps. The axes are (rows, columns), with row 0 at the top, or in 3-D
    (depth, rows, columns), with depth 0 at the front. Every vector's components are in that order.

    State: `velocity`, (batch, ..., axes), whose component k lies on its cell's lower face along axis k; `density` and
        `pressure`, (batch, ...), at the centres; `solid_force`, (batch, axes), the fluid's force on all solids; and for
        an open back, bottom or right, such as `right_outflow`, the velocity through that side's faces. With open
        sides and no inflow, `wind_deficit`, (batch, cells, axes), is the wind outside less each velocity at them.
    Action: each fan's acceleration at its centre. Then, if `actuated`, one shaped like `velocity`, and flattened.
        It has no bounds.
    Observation: every field but `wind_deficit`, flattened.

    Args:
        size: n for a square, (rows, columns), or (depth, rows, columns).
        viscosity: The kinematic viscosity.
        boundary: "periodic", "walled" (the fluid slips), "no-slip" or "open". Or a dict of those and "inflow", by side:
            "top", "bottom", "left", "right", "front", "back". A side that it leaves out is "walled".
        wall_velocity: A dict with the velocity of any no-slip side, and of each inflow: one vector, or one for each
            cell along the side. Each becomes a parameter, such as `top_velocity`.
        solid: Each cell's solid share, from 0 to 1.
        force: An acceleration: one vector, or shaped like `velocity`.
        buoyancy: The upward acceleration of a unit of density.
        source: The density added each step: one number, or one for each cell.
        fans: A count, spread evenly, or each one's place.
        fan_radius: The standard deviation of a fan's Gaussian footprint.
        actuated: Whether the action has an acceleration for every face, as a network inside the solver gives.
        tolerance: The pressure solve's error in the velocity, over the velocity, each as a root mean square.
            By default 1e-6 in float32, and 1e-11 in float64.
        substeps: By default, enough for the viscosity and for the speeds that the sides and a buoyant source
            suggest. A step that is too fast for them is taken again with more.
    """

    viscosity: Tensor
    solid: Tensor
    fans: Tensor
    default_wind_deficit: Tensor
    _linear_below = 0.0

    def __init__(
        self,
        size: int | Sequence[int] = 64,
        *,
        viscosity: Quantity = 0.0,
        boundary: str | Mapping[str, str] = "periodic",
        wall_velocity: Mapping[str, Quantity] | None = None,
        solid: Quantity = 0.0,
        force: Quantity = None,
        buoyancy: Quantity = 0.0,
        source: Quantity = 0.0,
        fans: Quantity = 0,
        fan_radius: Quantity = 4.0,
        actuated: bool = False,
        tolerance: float | None = None,
        substeps: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        shape, zero = limits.shape_of(size), torch.zeros(())
        self._sides = sides_of(boundary, len(shape))
        self._grid = Grid(shape, tuple(side.kind == "periodic" for side in self._sides[::2]))
        self._is_actuated, self._tolerance = bool(actuated), limits.tolerance_of(tolerance)
        given = {
            "viscosity": viscosity,
            "solid": solid,
            "force": [0.0] * len(shape) if force is None else force,
            "buoyancy": buoyancy,
            "source": source,
            "fans": grids.places("fans", fans, shape),
            "fan_radius": fan_radius,
            **_side_velocities(self._sides, wall_velocity, len(shape)),
        }
        parameters = {name: arguments.floats(value) for name, value in given.items()}
        state = {
            "velocity": zero.expand(*shape, len(shape)),
            "density": zero.expand(shape),
            "pressure": zero.expand(shape),
            "solid_force": zero.expand(len(shape)),
            **{f"{side.name}_outflow": zero.expand(side.shape(self._grid)) for side in self._sides if side.has_field},
        }
        if follows_first_flow(self._sides):
            state[DEFICIT] = zero.expand(len(side_cells(self._grid, self._sides)), len(shape))
        if substeps is None:
            plain = {name: elements.plain(name, value) for name, value in parameters.items()}
            substeps = limits.substeps_for(self._grid, self._sides, plain)
        super().__init__(
            state=state, parameters=parameters, stages=(), substeps=substeps, limit=_BLOW_UP, dtype=dtype, device=device
        )
        if DEFICIT in state:  # it is always 0, so a `state_dict` has no need of it
            self.register_buffer(f"default_{DEFICIT}", self.default_wind_deficit, persistent=False)
        limits.check_walls(self._sides, values := self.parameter_values())
        limits.check_inflows(self._grid, self._sides, values)

    def initial_state(self, batch: int = 1, *, wind: Quantity = None, **fields: Quantity) -> dl.State:
        """As for any simulator. An open side's outflow is by default the velocity through the faces before it.

        Args:
            wind: The velocity outside the open sides, (axes,) or (batch, axes). By default, the first velocity that
                most of those sides share.
        """
        deficit = {DEFICIT: 0.0} if hasattr(self, "default_wind_deficit") else {}
        state = super().initial_state(batch, **deficit | fields)
        if wind is not None:
            if not deficit or DEFICIT in fields:
                raise ValueError(
                    "wind= needs an open side, an axis without walls, and no inflow, whose wall_velocity would be the "
                    f"wind. It sets {DEFICIT}, so that cannot be given too."
                )
            deficit_field = deficit_for(wind, self._grid, self._sides, state.velocity)
            state = super().initial_state(batch, **fields, wind_deficit=deficit_field)
        outlets = {f"{side.name}_outflow": side.axis for side in self._sides if side.has_field}
        last = {name: state.velocity[..., axis].select(1 + axis, -1) for name, axis in outlets.items()}
        return state.replace(**{name: faces.clone() for name, faces in last.items() if name not in fields})

    def vorticity(self, state: dl.State) -> Tensor:
        """The velocity's curl at the cells' centres, by central differences, and one-sided ones at a side.

        In 2-D it is (batch, rows, columns), and positive where a picture turns anticlockwise. In 3-D it is
        (batch, depth, rows, columns, 3).
        """
        grid, velocity = self._grid, self._at_centres(state)

        def slope(component: int, axis: int) -> Tensor:
            centres, along = velocity[..., component], axis + 1
            if grid.is_periodic[axis] or grid.shape[axis] == 1:
                return (centres.roll(-1, along) - centres.roll(1, along)) / 2
            return torch.gradient(centres, dim=along)[0]

        turns = [slope(b, a) - slope(a, b) for a, b in ([(0, 1)] if grid.dimension == 2 else [(1, 2), (2, 0), (0, 1)])]
        return turns[0] if grid.dimension == 2 else torch.stack(turns, dim=-1)

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        limits.check_viscosity(self._grid, values["viscosity"], self.substeps)

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        shape, axes = self._grid.shape, self._grid.dimension
        moving = (side for side in self._sides if side.has_velocity)
        return {
            "viscosity": dl.Allowed(least=0),
            "solid": dl.Allowed(shape, each=axes, least=0, most=1),
            "force": dl.Allowed((*shape, axes), each=axes),
            "buoyancy": dl.Allowed(),
            "source": dl.Allowed(shape, each=axes),
            "fans": dl.Allowed((shapes["fans"][0], axes)),
            "fan_radius": dl.Allowed(above=0),
            **{f"{side.name}_velocity": dl.Allowed((*side.shape(self._grid), axes), each=axes - 1) for side in moving},
        }

    @dl.hook
    def defaults(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Tensor | None]:
        """A state without `wind_deficit` has still air outside."""
        is_without = hasattr(self, "default_wind_deficit") and "velocity" in shapes and DEFICIT not in shapes
        return {DEFICIT: None} if is_without else {}

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        return step.substep(self._grid, self._sides, shapes, len(self.fans), self._is_actuated, self.substeps)

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        tolerance = max(self._tolerance or _TOLERANCES[self.dtype], _FINEST[self.dtype])
        found = derived.derived(self._grid, self._sides, values, self.dt / self.substeps)
        numbers = {"tolerance": tolerance, "tiny": _TINY[self.dtype], "linear_below": self._linear_below}
        return {**found, **{name: values["viscosity"].new_tensor([number]) for name, number in numbers.items()}}

    @dl.hook
    def smooth_below(self, size: float) -> None:
        """A limiter that is the same in all units has no derivative where the fluid is clear."""
        self._linear_below = size

    @dl.hook
    def action_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @dl.hook
    def appearance(self) -> Mapping[str, Any]:
        handedness = 1 if self._grid.dimension == 2 else -1  # as they are drawn, (depth, rows, columns) are left-handed
        fields = {"vorticity": lambda state: handedness * self.vorticity(state), "velocity": self._at_centres}
        return {"fields": fields, "solid": self.solid.detach().expand(self._grid.shape)}

    def _at_centres(self, state: dl.State) -> Tensor:
        def upper_faces(side: Side) -> Tensor | None:
            none = torch.zeros_like(state.velocity[..., side.axis].select(1 + side.axis, -1))
            if side.kind != "inflow":
                return {"periodic": None, "open": getattr(state, f"{side.name}_outflow", None)}.get(side.kind, none)
            values, grid = dl.parameters_of(self, state), self._grid
            given = arguments.each(values[f"{side.name}_velocity"], *side.shape(grid), grid.dimension)
            solid = arguments.each(values["solid"], *grid.shape).select(1 + side.axis, -1)
            return none + (given[..., side.axis] * solids.wetted(solid)).to(none)

        return grids.at_centres(state.velocity, [upper_faces(side) for side in self._sides[1::2]])


def _side_velocities(sides: Sequence[Side], given: Mapping[str, Quantity] | None, axes: int) -> dict[str, Quantity]:
    given, by_name = {} if given is None else given, {side.name: side for side in sides}
    if not isinstance(given, Mapping):
        raise TypeError('wall_velocity must be a dict by side, such as {"top": (0, 0.5)}.')
    for name in given:
        arguments.one_of(f"side of a {axes}-D fluid", name, by_name)
        if not by_name[name].has_velocity:
            raise ValueError(
                f'The {name} is "{by_name[name].kind}", so it has no velocity. Make it "no-slip" or "inflow".'
            )
    for side in (side for side in sides if side.kind == "inflow" and side.name not in given):
        raise ValueError(f'The {side.name} is an inflow. Give its velocity: wall_velocity={{"{side.name}": ...}}.')
    return {f"{side.name}_velocity": given.get(side.name, [0.0] * axes) for side in sides if side.has_velocity}
