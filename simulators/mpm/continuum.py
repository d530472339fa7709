"""`MPM`: the arguments, checks and observation around the material point method."""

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
from difflab.simulators import body_sense, contact, elements
from difflab.simulators.mpm import (
    boundaries,
    crowding,
    outlines,
    shapes,
    solid_tables,
    solids,
    sparse_grid,
    stability,
    step,
    tool_motion,
)
from difflab.simulators.mpm.materials import BUILT_IN, DEFAULTS, Material, Stress, cone_slope, material_of
from difflab.simulators.mpm.scene import MPMScene
from difflab.simulators.mpm.shapes import stored_obstacles
from difflab.simulators.mpm.tools import Tool, Toolkit
from difflab.simulators.scene_files import FromScene

_OF_PARTICLES = (
    *("x", "v", "C", "F"),
    *("mu", "lam", "density", "yield_strain", "muscle_strength", "fibre", "material", "muscle", "part", "part_share"),
    *("viscosity", "courant_squared", "shortfall"),
)


class MPM(FromScene, dl.Simulator, scene=MPMScene):
    """Solids and liquid as particles in the unit square or cube, with y up, a floor and walls.

    State: `x` and `v`, (batch, n, 2 or 3). `C`, the velocity's gradient, and `F`, the deformation, are matrices.
        With tools: `tool_x`, `tool_angle` or in 3-D `tool_quaternion`, `tool_v`, `tool_spin`, and from the material,
        as means over the last step, `tool_force` and `tool_torque`.
    Action: for each muscle, its tension over `muscle_strength`; positive contracts it. Then each driven tool's
        velocity and spin.
    Observation: the clock's harmonics; the parts' mean height and speed along x; each part's offset and velocity;
        each tool's fields.

    Args:
        particles: (n, 2 or 3): the default state. Each stands for the same volume; place two a cell along each axis.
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
    density: Tensor
    muscle: Tensor
    part: Tensor
    _material: Tensor
    _obstacle_kinds: Tensor
    _obstacle_shapes: Tensor
    _toolkit, _is_viscous = Toolkit(), False  # which the first release's pickles lack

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
        _check_inside(x[None], math.inf)
        materials, which = _materials(material, count)
        muscle = elements.labels("muscle", muscle, count)
        if part is None:
            is_liquid = _is_liquid(materials, which)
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
            state=state | kit.state(tools),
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
        self._muscle_actions = int(muscle.max()) + 1
        self._materials, self._clock = materials, dl.Clock(clock_period, clock_harmonics)
        self.parameter_values()

    @property
    def grid(self) -> int:
        return self._grid

    @property
    def obstacles(self) -> tuple[shapes.Obstacle, ...]:
        return self._obstacles

    @property
    def clock_period(self) -> int:
        return self._clock.period

    @property
    def is_liquid(self) -> Tensor:
        """(n,) booleans."""
        return _is_liquid(self._materials, self._material)

    @property
    def mass(self) -> Tensor:
        """(n,). Without tools, which must weigh against it, each particle is taken to fill half a cell each way."""
        count, dimension = self.default_x.shape
        volume = _particle_volume(self) if self._toolkit else 0.5**dimension
        return self.density.expand(count) * (volume / float(self._grid) ** dimension)

    @property
    def tool_mass(self) -> Tensor:
        """(k,). A driven tool's is infinite."""
        if not any((kit := self._toolkit).is_free):
            return self.default_x.new_full((len(kit),), math.inf)
        values = _with_pivots(self, self.parameter_values())
        mass = values["tool_density"] * solids.bulk(*solid_tables.tool_pieces(kit, values), kit.owners).volume
        return torch.where(mass.new_tensor(kit.is_free).bool(), mass[0], math.inf)

    @dl.hook
    def body_mass(self) -> Tensor:
        return self.mass * (self.part >= 0)

    @property
    def width(self) -> float:
        """The extent along x, in the default state, of the particles that are in a part."""
        along = self.default_x[self.part >= 0, 0]
        return float(along.max() - along.min())

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        (count, dimension), cells = shapes["x"], self._grid
        blocks = dl.capacity("blocks_needed", expected=functools.partial(_blocks_at_start, cells, self.limit))
        layout = step.Layout(
            particles=count,
            dimension=dimension,
            cells=cells,
            blocks=blocks,
            materials=self._materials,
            is_viscous=self._is_viscous,
            muscles=self._muscle_actions,
            obstacles=len(self._obstacles),
            kit=self._toolkit,
        )
        return step.substep(layout, step.observation(layout, self._clock, self._parts))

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
    def observe(self, state: dl.State) -> Tensor:
        def means(field: Tensor) -> Tensor:
            sums = field.new_zeros(len(field), self._parts, field.shape[2])
            return sums.index_add(1, self.part.clamp(min=0), self._part_shares()[:, None] * field)

        seen = body_sense.observe(self._clock, state, means(state.x), means(state.v))
        return torch.cat([seen, tool_motion.observe(state)], 1) if self._toolkit else seen

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        planes = [obstacle for obstacle in self._obstacles if isinstance(obstacle, shapes.HalfSpace)]
        values = _with_pivots(self, self.parameter_values())
        return {
            "radius": 0.4 / self._grid,  # neighbours half a cell apart leave no hole
            "fixed": shapes.obstacle_points(planes, self._grid, self.default_x.shape[1]),
            "hulls": functools.partial(outlines.hulls, self._toolkit, self._obstacles, values),
            "is_liquid": self.is_liquid,
            "ground": boundaries.FLOOR / self._grid,
        }

    def _part_shares(self) -> Tensor:
        parts, is_seen = self.part.clamp(min=0), (self.part >= 0).to(self.dtype)
        return is_seen / is_seen.new_zeros(self._parts).index_add(0, parts, is_seen).clamp(min=1)[parts]

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        sizes = {"muscle": self._muscle_actions, "part": self._parts, "_obstacle_kinds": len(shapes.Kind)}
        for name, size in sizes.items():
            if ((labels := getattr(self, name)) >= size).any():
                raise ValueError(f"{name} holds {int(labels.max())}, but this simulator has {size}. Build a new one.")
        for ratio in map(float, values["poisson_ratio"].aminmax() if len(values["poisson_ratio"]) else ()):
            if not -1 < ratio < 0.5:
                cure = "A ratio of 0.5 is infinitely stiff: 0.45 is nearly incompressible."
                raise ValueError(f"poisson_ratio must be above -1 and below 0.5, not {ratio:g}. {cure}")
        if not values["fibre"].any(-1).all():
            raise ValueError("A fibre is a direction, and must not be all zeros.")
        gravity = values["gravity"]
        dl.Allowed(self.default_x.shape[1:] if gravity.dim() > 1 else ()).check("gravity", gravity)
        if "friction_angle" in values and (values["friction_angle"] >= math.pi / 2).any():
            angle = float(values["friction_angle"].max())
            raise ValueError(
                f"friction_angle is in radians, and below π / 2. For {angle:g}°, give math.radians({angle:g})."
            )
        if kit := self._toolkit:
            if not torch.equal(self.get_buffer("_tool_layout").cpu(), kit.constants()["_tool_layout"].cpu()):
                raise ValueError("The state_dict was of tools with other kinds of shape or motion. Build those.")
            kit.check(values)
        is_loose = any(material.is_loose for material in self._materials)
        stability.check_sound(_courant_squared(self, values), self.dt, self.substeps, is_loose)
        if "viscosity" in values:
            stability.check_viscosity(values["viscosity"], self.dt, self.substeps, self._grid)

    def _lame(self, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        modulus, ratio = (elements.each(values[name], len(self.part)) for name in ("youngs_modulus", "poisson_ratio"))
        mu = modulus / (2 * (1 + ratio))
        return mu, 2 * mu * ratio / (1 - 2 * ratio)

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        dimension = shapes["x"][1]
        (mu, lam), gravity = self._lame(values), values["gravity"]
        # Motion is the same in any unit of mass, but rounding is not.
        unit = values["density"].detach().amax(1, keepdim=True)
        fibre = values["fibre"]
        down = -torch.eye(dimension, dtype=self.dtype, device=self.device)[1]
        derived = {
            "mu": mu / unit,
            "lam": lam / unit,
            "density": values["density"] / unit,
            "yield_strain": values["yield_strain"],
            "muscle_strength": values["muscle_strength"] * (self.muscle >= 0) / unit,
            "fibre": fibre / fibre.norm(dim=2, keepdim=True),
            "gravity": gravity if gravity.dim() > 1 else gravity[:, None] * down,
            "retained": torch.exp(-self.dt / self.substeps * values["damping"]),
            **{name: contact.finite(values[name]) for name in ("friction", "wall_friction")},
            "material": self._material[None],
            "muscle": self.muscle.clamp(min=0)[None],
            "part": self.part.clamp(min=0)[None],
            "part_share": self._part_shares()[None],
        }
        if BUILT_IN["sand"] in self._materials:
            is_sand = self._material == self._materials.index(BUILT_IN["sand"])
            slope = cone_slope(values["friction_angle"], values["poisson_ratio"], dimension)
            derived["yield_strain"] = torch.where(is_sand, slope, values["yield_strain"])
        if "viscosity" in values:
            derived["viscosity"] = values["viscosity"] * values["density"] / unit
        if loose := [index for index, material in enumerate(self._materials) if material.is_loose]:
            usual = int((self._material == loose[0]).byte().argmax())
            derived |= crowding.derive(derived["density"], usual, _particle_volume(self))
        if self._obstacles or self._toolkit:
            radii = getattr(self, "_obstacle_radii", None)
            obstacles = stored_obstacles(self._obstacle_kinds, self._obstacle_shapes, radii)
            unit_mass = unit[:, 0] * (_particle_volume(self) / self._grid**dimension if self._toolkit else 1)
            derived |= solid_tables.derive(
                self._toolkit, obstacles, _with_pivots(self, values), self._grid, unit_mass, self._muscle_actions
            )
            derived["courant_squared"] = _courant_squared(self, values)
        return derived


def _with_pivots(sim: MPM, values: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return {**values, "tool_pivots": sim.get_buffer("_tool_pivots")} if sim._toolkit else values


def _particle_volume(sim: MPM) -> float:
    """In cells. It takes many passes over the particles, so it is kept until their spread changes, as on loading."""
    spread = sim.default_x.double().var(0, correction=0).tolist()
    if vars(sim).get("_packing", (None,))[0] != spread:
        vars(sim)["_packing"] = spread, crowding.particle_volume(sim.default_x, sim._grid)
    return float(vars(sim)["_packing"][1])


def _courant_squared(sim: MPM, values: Mapping[str, Tensor]) -> Tensor:
    """For each particle, the square of the cells that sound crosses in a substep."""
    mu, lam = sim._lame(values)
    stiffness = lam + torch.where(sim.is_liquid, 2 / 3, 2) * mu
    return stiffness / elements.each(values["density"], len(sim.part)) * (sim.dt / sim.substeps * sim._grid) ** 2


def _blocks_at_start(cells: int, limit: float, state: dl.State) -> int:
    _check_inside(state.x, limit)
    if hasattr(state, "tool_quaternion") and not state.tool_quaternion.any(2).all():
        raise RangeError("A tool_quaternion is all zeros. One that does not turn is (1, 0, 0, 0).")
    return sparse_grid.blocks_in_use(state.x, cells)


def _materials(given: str | Stress | Sequence[str | Stress], count: int) -> tuple[tuple[Material, ...], Tensor]:
    """The different materials, and each particle's index among them."""
    each = [given] if isinstance(given, str) or callable(given) else list(given)
    if len(each) not in (1, count):
        raise ValueError(
            f"material must be one name or function, or one for each of {count} particles, not {len(each)}."
        )
    # Sorted, so that scenes with the same materials share their kernels.
    kinds = sorted(dict.fromkeys(each), key=lambda kind: kind if isinstance(kind, str) else "~")
    index = {kind: number for number, kind in enumerate(kinds)}
    which = torch.tensor([index[kind] for kind in each], dtype=torch.int32, device="cpu")
    return tuple(map(material_of, kinds)), which.expand(count).clone()


def _is_liquid(materials: Sequence[Material], which: Tensor) -> Tensor:
    return torch.tensor([kind == BUILT_IN["liquid"] for kind in materials], device=which.device)[which]


def _check_inside(x: Tensor, limit: float) -> None:
    """Beyond `limit`, a place is left to be reported as a divergence."""
    outside = ((x < 0) | (x > 1)) & (x.abs() < limit)
    if outside.any():
        environment, particle, _ = outside.nonzero()[0].tolist()
        place = ", ".join(f"{value:g}" for value in x[environment, particle].tolist())
        raise RangeError(
            f"Particle {particle} is at ({place}), outside the box: every coordinate must be from 0 to 1. "
            "Move the body, or scale it down."
        )
