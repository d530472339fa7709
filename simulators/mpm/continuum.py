"""`MPM`: the arguments, checks and observation around the material point method."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.errors import RangeError
from difflab.language import Device, Quantity
from difflab.migration import mpm as migration
from difflab.simulators import contact, elements
from difflab.simulators.mpm import (
    boundaries,
    crowding,
    limits,
    mass_properties,
    outlines,
    packing,
    particle_tables,
    shapes,
    sizes,
    solid_tables,
    sparse_grid,
    step,
)
from difflab.simulators.mpm.materials import BUILT_IN, DEFAULTS, Stress, are_liquid, assigned
from difflab.simulators.mpm.scene import MPMScene
from difflab.simulators.mpm.tools import Tool, Toolkit
from difflab.simulators.scene_files import FromScene

_OF_PARTICLES = (
    *("x", "v", "C", "F", "volume", "particle_size"),
    *("mu", "lam", "density", "yield_strain", "muscle_strength", "fibre", "material", "muscle", "part", "part_share"),
    *("viscosity", "courant_squared", "shortfall"),
)


class MPM(FromScene, dl.Simulator, scene=MPMScene):
    """Solids and liquid as particles in the unit square or cube, with y up, a floor and walls.

    State: `x` and `v`, (batch, n, 2 or 3). `C`, the velocity's gradient, and `F`, the deformation, are matrices.
        With tools: `tool_x`, `tool_angle` or in 3-D `tool_quaternion`, `tool_v`, `tool_spin`, and from the material,
        as means over the last step, `tool_force` and `tool_torque`.
        With liquid, sand or tools: `volume`, (batch, n), what each particle stands for when it is not deformed.
    Action: for each muscle, its tension over `muscle_strength`; positive contracts it. Then each driven tool's
        velocity and spin.
    Observation: the clock's harmonics; the parts' mean height and speed along x; each part's offset and velocity;
        each tool's fields.

    Args:
        particles: (n, 2 or 3): the default state. Their spacing gives their volumes, and half a cell is best.
        grid: The cells along each side. The floor is two cells high.
        material: "corotated", "neo-hookean", "liquid", "plastic", "sand" or a function `stress(F, R, mu, lam)`.
            This and the next ten are one value, or one for each particle.
        youngs_modulus: A liquid's bulk modulus is this over `3 * (1 - 2 * poisson_ratio)`.
        poisson_ratio: Above -1 and below 0.5.
        density: Mass per volume.
        yield_strain: The shear beyond which "plastic" flows.
        friction_angle: Of "sand", in radians: about the slope of a heap of it. By default, 30 degrees.
        viscosity: Kinematic, of any material. Only a simulator that is given one has this parameter.
        muscle: The index of the action that drives a particle, or -1.
        muscle_strength: The stress that an action of 1 makes.
        fibre: The direction in which a muscle pulls. By default, y.
        part: The index of the body part that a particle is observed in, or -1.
            By default each muscle is a part, and so are all other solids together.
        gravity: A vector, or its downward size.
        damping: Drag: the rate at which every velocity decays.
        friction: Coulomb's coefficient on the floor. `inf` sticks.
        wall_friction: On the walls and the ceiling.
        obstacles: Each a `Box`, `Sphere`, `Capsule`, `Cylinder` or `HalfSpace`, which stays where it is.
        obstacle_friction: One number, or one for each obstacle.
        tools: Each a `Tool`. They bring the parameters `tool_friction`, `tool_softness` and `tool_density`, one for
            each tool, and `tool_ends` and `tool_radius`, one for each of their shapes.
        clock_period: The steps in which the observed clock repeats.
        clock_harmonics: How many multiples of that frequency it shows.
    """

    default_x: Tensor
    default_volume: Tensor
    density: Tensor
    muscle: Tensor
    part: Tensor
    _material: Tensor
    _obstacle_kinds: Tensor
    _obstacle_shapes: Tensor

    def __init__(
        self,
        particles: Quantity,
        *,
        grid: int = DEFAULTS["grid"],
        material: str | Stress | Sequence[str | Stress] = DEFAULTS["material"],
        youngs_modulus: Quantity = DEFAULTS["youngs_modulus"],
        poisson_ratio: Quantity = DEFAULTS["poisson_ratio"],
        density: Quantity = DEFAULTS["density"],
        yield_strain: Quantity = DEFAULTS["yield_strain"],
        friction_angle: Quantity = None,
        viscosity: Quantity = None,
        muscle: Quantity = -1,
        muscle_strength: Quantity = DEFAULTS["muscle_strength"],
        fibre: Quantity = None,
        part: Quantity = None,
        gravity: Quantity = 9.8,
        damping: Quantity = 0.0,
        friction: Quantity = 0.5,
        wall_friction: Quantity = 0.0,
        obstacles: Sequence[shapes.Obstacle] = (),
        obstacle_friction: Quantity = 0.0,
        tools: Sequence[Tool] = (),
        dt: float = 1e-3,
        substeps: int = 1,
        clock_period: int = 314,
        clock_harmonics: int = 2,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        x = elements.positions("particles", particles, (2, 3))
        count, dimension = x.shape
        if not 8 <= arguments.count("grid", grid) <= sparse_grid.MAX_CELLS[dimension]:
            raise ValueError(f"grid must be from 8 to {sparse_grid.MAX_CELLS[dimension]} in {dimension}-D, not {grid}.")
        limits.check_inside(x[None], math.inf)
        materials, which = assigned(material, count)
        muscle = elements.labels("muscle", muscle, count)
        if part is None:
            is_liquid = are_liquid(materials, which)
            is_seen = ~is_liquid | is_liquid.all()
            part = torch.full_like(muscle, -1).masked_scatter(
                is_seen, muscle[is_seen].unique(return_inverse=True)[1].int()
            )
        part = elements.labels("part", part, count)
        if part.max() < 0:
            raise ValueError("part is -1 for every particle. Put at least one in part 0.")
        parameters = {
            "youngs_modulus": youngs_modulus,
            "poisson_ratio": poisson_ratio,
            "density": density,
            "yield_strain": yield_strain,
            "muscle_strength": muscle_strength,
            "fibre": [0.0, 1.0, 0.0][:dimension] if fibre is None else fibre,
            "gravity": gravity,
            "damping": damping,
            "friction": friction,
            "wall_friction": wall_friction,
            "obstacle_friction": obstacle_friction,
        }
        if friction_angle is not None or BUILT_IN["sand"] in materials:
            parameters["friction_angle"] = DEFAULTS["friction_angle"] if friction_angle is None else friction_angle
        if viscosity is not None:
            parameters["viscosity"] = viscosity
        tools = tuple(tools) if isinstance(tools, Iterable) else () if tools is None else (tools,)
        self._toolkit = kit = Toolkit.of(tools, dimension)
        self.tools, self._is_viscous = tools, viscosity is not None
        self._grid, self._parts, self._obstacles = int(grid), int(part.max()) + 1, tuple(obstacles)
        at_rest = torch.eye(dimension, device="cpu").expand(count, -1, -1).numpy()
        state = {"x": arguments.floats(particles), "v": (0 * x).numpy(), "C": 0 * at_rest, "F": at_rest.copy()}
        super().__init__(
            state=state | kit.state(tools) | {"volume": packing.volumes(x, self._grid).numpy()},
            parameters={name: arguments.floats(value) for name, value in parameters.items()} | kit.parameters(tools),
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        constants = {"muscle": muscle, "part": part, "_material": which, **kit.constants()}
        for name, value in (constants | shapes.obstacle_constants(self._obstacles, dimension)).items():
            self.register_constant(name, value)
        self.register_buffer("default_volume", self.default_volume, persistent=False)  # it follows from the places
        self.register_load_state_dict_post_hook(_measure_volumes)  # type: ignore[no-untyped-call]
        self._muscle_actions = int(muscle.max()) + 1
        self._materials, self._clock = materials, dl.Clock(clock_period, clock_harmonics)
        self.parameter_values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.add_volumes(self, packing.volumes, _measure_volumes)

    def initial_state(self, batch: int = 1, **fields: Quantity) -> dl.State:
        """Unless `volume` is given, particles that `x` packs otherwise than the simulator's get the volumes of that."""
        if "volume" in fields or not _needs_volume(self):
            return super().initial_state(batch, **fields)
        state = super().initial_state(batch, **fields, volume=self.default_volume.clone())
        if "x" not in fields:
            return state
        return state.replace(volume=packing.volumes_elsewhere(state.x, state.F, self.default_x, self.default_volume))

    @property
    def grid(self) -> int:
        return self._grid

    @property
    def obstacles(self) -> tuple[shapes.Obstacle, ...]:
        return shapes.as_stored(self._obstacles, *_stored_obstacles(self))

    @property
    def clock_period(self) -> int:
        return self._clock.period

    @property
    def is_liquid(self) -> Tensor:
        """(n,) booleans."""
        return are_liquid(self._materials, self._material)

    @property
    def mass(self) -> Tensor:
        """(n,), of the particles that the simulator was built with."""
        return self.density * self.default_volume

    @property
    def tool_mass(self) -> Tensor:
        """(k,). A driven tool's is infinite."""
        if not any((kit := self._toolkit).is_free):
            return self.default_x.new_full((len(kit),), math.inf)
        values = _with_pivots(self, self.parameter_values())
        bulk = mass_properties.bulk(*solid_tables.tool_pieces(kit, values), kit.owners, kit.is_free)
        mass = values["tool_density"] * bulk.volume
        return torch.where(mass.new_tensor(kit.is_free).bool(), mass[0], math.inf)

    @dl.hook
    def body_mass(self) -> Tensor:
        return self.mass * (self.part >= 0)

    @dl.hook
    def action_range(self) -> tuple[Quantity, Quantity]:
        """A muscle's is from -1 to 1. A tool's velocity and spin have no bounds."""
        most = self.default_x.new_tensor([1.0] * self._muscle_actions + [math.inf] * self._toolkit.action_size)
        return -most, most

    @property
    def width(self) -> float:
        """The extent along x, in the default state, of the particles that are in a part."""
        along = self.default_x[self.part >= 0, 0]
        return float(along.max() - along.min())

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        (count, dimension), cells = shapes["x"], self._grid
        # Thin solids part the grid, with copies of blocks that only a sparse one can hold.
        dense = None if self._obstacles or self._toolkit else sparse_grid.dense_blocks(count, dimension, cells)
        blocks = dense or dl.capacity("blocks_needed", lambda state: sparse_grid.blocks_in_use(state.x, cells))
        layout = step.Layout(
            particles=count,
            dimension=dimension,
            cells=cells,
            blocks=blocks,
            is_dense=dense is not None,
            materials=self._materials,
            is_viscous=self._is_viscous,
            has_volumes="volume" in shapes,
            muscles=self._muscle_actions,
            obstacles=len(self._obstacles),
            kit=self._toolkit,
        )
        substep = step.substep(layout, step.observation(layout, self._clock, self._parts))
        return dataclasses.replace(substep, check_start=functools.partial(_check_start, self.limit))

    @dl.hook
    def defaults(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Tensor | None]:
        """A state without `volume` has the simulator's own particles."""
        is_new = "F" not in shapes
        return {} if "volume" in shapes or (is_new and _needs_volume(self)) else {"volume": None}

    @dl.hook
    def sort(self, state: dl.State) -> tuple[Tensor, Sequence[str]] | None:
        keys = sparse_grid.keys_to_sort_by(state.x, self._grid)
        return None if keys is None else (keys, _OF_PARTICLES)

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        count, dimension = self.default_x.shape
        return {
            **dict.fromkeys(("youngs_modulus", "yield_strain"), dl.Allowed((count,), each=True, least=0)),
            **dict.fromkeys(("muscle_strength", "poisson_ratio"), dl.Allowed((count,), each=True)),
            "density": dl.Allowed((count,), each=True, above=0),
            "fibre": dl.Allowed((count, dimension), each=True),
            "damping": dl.Allowed(least=0),
            **dict.fromkeys(("friction", "wall_friction"), contact.FRICTION),
            "obstacle_friction": dl.Allowed((len(self._obstacles),), each=True, least=0, finite=False),
            **{n: dl.Allowed((count,), each=True, least=0) for n in ("friction_angle", "viscosity") if n in shapes},
            **self._toolkit.allowed(),
        }

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        planes = [obstacle for obstacle in self.obstacles if isinstance(obstacle, shapes.HalfSpace)]
        return {
            "radius": 0.4 / self._grid,  # neighbours half a cell apart leave no hole
            "fixed": shapes.obstacle_points(planes, self._grid, self.default_x.shape[1]),
            "hulls": outlines.Hulls(
                self._toolkit, _stored_obstacles(self), _with_pivots(self, self.parameter_values())
            ),
            "is_liquid": self.is_liquid,
            "ground": boundaries.FLOOR / self._grid,
            "walls": (0, -math.inf, 1, math.inf),  # without the ceiling, which would leave most of a film empty
        }

    def _part_shares(self) -> Tensor:
        parts, is_seen = self.part.clamp(min=0), (self.part >= 0).to(self.dtype)
        return is_seen / is_seen.new_zeros(self._parts).index_add(0, parts, is_seen).clamp(min=1)[parts]

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        sizes = {"muscle": self._muscle_actions, "part": self._parts, "_obstacle_kinds": len(shapes.Kind)}
        sizes["_material"] = len(self._materials)
        for name, size in sizes.items():
            if ((labels := getattr(self, name)) >= size).any():
                raise ValueError(f"{name} holds {int(labels.max())}, but this simulator has {size}. Build a new one.")
        limits.check_materials(values)
        gravity = values["gravity"]
        dl.Allowed(self.default_x.shape[1:] if gravity.dim() > 1 else ()).check("gravity", gravity)
        if kit := self._toolkit:
            if not torch.equal(self.get_buffer("_tool_layout").cpu(), kit.constants()["_tool_layout"].cpu()):
                raise ValueError("The state_dict was of tools with other kinds of shape or motion. Build those.")
            kit.check(values)
        is_loose = any(material.is_loose for material in self._materials)
        limits.check_sound(_courant_squared(self, values), self.dt, self.substeps, is_loose)
        if "viscosity" in values:
            limits.check_viscosity(values["viscosity"], self.dt, self.substeps, self._grid)

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        dimension = shapes["x"][1]
        gravity, down = values["gravity"], -torch.eye(dimension, dtype=self.dtype, device=self.device)[1]
        # Motion is the same in any unit of mass, but rounding is not.
        unit = values["density"].detach().amax(1, keepdim=True)
        usual_volume = sizes.usual_volume(self._grid, dimension)
        derived = {
            **sizes.derive(self.default_volume, usual_volume, "volume" in shapes, _needs_volume(self)),
            **particle_tables.derive(values, self._materials, self._material, self.muscle, unit),
            "gravity": gravity if gravity.dim() > 1 else gravity[:, None] * down,
            "retained": torch.exp(-self.dt / self.substeps * values["damping"]),
            **{name: contact.finite(values[name]) for name in ("friction", "wall_friction")},
            "part": self.part.clamp(min=0)[None],
            "part_share": self._part_shares()[None],
        }
        if loose := [index for index, material in enumerate(self._materials) if material.is_loose]:
            usual = int((self._material == loose[0]).byte().argmax())
            derived |= crowding.derive(derived["density"], usual, dimension)
        if self._obstacles or self._toolkit:
            obstacles = _stored_obstacles(self)
            unit_mass = unit[:, 0] * usual_volume
            derived |= solid_tables.derive(
                self._toolkit, obstacles, _with_pivots(self, values), self._grid, unit_mass, self._muscle_actions
            )
            derived["courant_squared"] = _courant_squared(self, values)
        return derived


def _needs_volume(sim: MPM) -> bool:
    """Solids alone move the same whatever their particles' volume, so their state goes without it."""
    return bool(sim._toolkit) or any(material.is_loose for material in sim._materials)


def _measure_volumes(sim: MPM, _unmatched_keys: object) -> None:
    """After a `state_dict` has brought other places."""
    if not sim.default_x.is_meta:
        sim.default_volume = packing.volumes(sim.default_x, sim.grid).to(sim.default_x)


def _stored_obstacles(sim: MPM) -> tuple[Tensor, Tensor, Tensor]:
    return shapes.stored_obstacles(sim._obstacle_kinds, sim._obstacle_shapes, getattr(sim, "_obstacle_radii", None))


def _with_pivots(sim: MPM, values: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return {**values, "tool_pivots": sim.get_buffer("_tool_pivots")} if sim._toolkit else values


def _courant_squared(sim: MPM, values: Mapping[str, Tensor]) -> Tensor:
    return particle_tables.courant_squared(values, sim.is_liquid, sim.dt / sim.substeps, sim.grid)


def _check_start(limit: float, state: dl.State) -> None:
    limits.check_inside(state.x, limit)
    if hasattr(state, "volume"):
        limits.check_volumes(state.volume, limit)
    if hasattr(state, "tool_quaternion") and not state.tool_quaternion.any(2).all():
        raise RangeError("A tool_quaternion is all zeros. One that does not turn is (1, 0, 0, 0).")
