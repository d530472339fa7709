"""`MPM`: the arguments, checks and observation around the material point method."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.errors import RangeError
from difflab.language import Device, Quantity
from difflab.simulators import body_sense, contact, elements
from difflab.simulators.mpm import boundaries, physics, shapes, sparse_grid
from difflab.simulators.mpm.materials import BUILT_IN, DEFAULTS, Material, Stress, material_of
from difflab.simulators.mpm.scene import MPMScene
from difflab.simulators.mpm.transfer import WIDTH
from difflab.simulators.scene_files import FromScene

_COURANT_LIMIT, _SAFE_COURANT = 1.3, 0.6  # solids at rest blow up from about 1, and liquid from 0.7
_OF_PARTICLES = (
    *("x", "v", "C", "F"),
    *("mu", "lam", "density", "yield_strain", "muscle_strength", "fibre", "material", "muscle", "part", "part_share"),
)


class MPM(FromScene, dl.Simulator, scene=MPMScene):
    """Solids and liquid as particles in the unit square or cube, with y up, a floor and walls.

    State: `x` and `v`, (batch, n, 2 or 3). `C`, the velocity's gradient, and `F`, the deformation, are matrices.
    Action: for each muscle, its tension over `muscle_strength`. Positive contracts it.
    Observation: the clock's harmonics; the parts' mean height and speed along x; each part's offset and velocity.

    Args:
        particles: (n, 2 or 3): the default state. Each stands for the same volume; place two a cell along each axis.
        grid: The cells along each side. The floor is two cells high.
        material: "corotated", "neo-hookean", "liquid", "plastic" or a function `stress(F, R, mu, lam)`.
            This and the next eight are one value, or one for each particle.
        youngs_modulus: A liquid's bulk modulus is this over `3 * (1 - 2 * poisson_ratio)`.
        poisson_ratio: Above -1 and below 0.5.
        density: Mass per volume.
        yield_strain: The shear beyond which "plastic" flows.
        muscle: The index of the action that drives a particle, or -1.
        muscle_strength: The stress that an action of 1 makes.
        fibre: The direction in which a muscle pulls. By default, y.
        part: The index of the body part that a particle is observed in, or -1.
            By default each muscle is a part, and so are all other solids together.
        gravity: A vector, or its downward size.
        damping: Drag: the rate at which every velocity decays.
        friction: Coulomb's coefficient on the floor. `inf` sticks.
        wall_friction: On the walls and the ceiling.
        obstacles: Each a `Box`, `Sphere` or `HalfSpace`, which stays where it is.
        obstacle_friction: One number, or one for each obstacle.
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
        self._grid, self._parts, self._obstacles = int(grid), int(part.max()) + 1, tuple(obstacles)
        at_rest = torch.eye(dimension, device="cpu").expand(count, -1, -1).numpy()
        super().__init__(
            state={"x": arguments.floats(particles), "v": (0 * x).numpy(), "C": 0 * at_rest, "F": at_rest.copy()},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        kinds, vectors = shapes.obstacle_arrays(obstacles, dimension)
        constants = {"muscle": muscle, "part": part, "_material": which, "_obstacle_kinds": kinds}
        for name, value in (constants | {"_obstacle_shapes": vectors.numpy()}).items():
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
        """(n,), if each particle fills half a cell along each axis."""
        count, dimension = self.default_x.shape
        return self.density.expand(count) / float(2 * self._grid) ** dimension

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
        nodes, matrices = blocks * 2**dimension, (count, dimension, dimension)
        is_rotated = dimension == 3 and any(kind.needs_rotation for kind in self._materials)
        stages = [
            *([boundaries.find_obstacle.over(nodes, count="nodes")] if self._obstacles else []),
            *([physics.rotate.over(count)] if is_rotated else []),
            physics.respond.over(count),
            physics.scatter.over(count),
            physics.accelerate.over(nodes, count="nodes"),
            physics.gather.over(count),
        ]
        scratch: dict[str, Any] = dict.fromkeys(["affine", "R"] if is_rotated else ["affine"], matrices)
        scratch |= dict.fromkeys(("momentum", "velocity"), (nodes, WIDTH))
        scratch |= {"normal": (nodes, dimension), "obstacle": dl.integers(nodes)} if self._obstacles else {}
        of_parts = body_sense.observation(self._clock, self._parts, dimension, x="part_x", v="part_v")
        return dl.Step(
            [sparse_grid.step(count, blocks, dimension, cells), *(stage.bind(cells=cells) for stage in stages)],
            scratch=scratch,
            options={
                "dimension": dimension,
                "materials": self._materials,
                "has_muscles": self._muscle_actions > 0,
                "has_obstacles": bool(self._obstacles),
            },
            action_size=self._muscle_actions,
            observation=dl.Step(
                [physics.add_to_part.over(count), of_parts],
                scratch=dict.fromkeys(("part_x", "part_v"), (self._parts, dimension)),
            ),
        )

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
        }

    @dl.hook
    def observe(self, state: dl.State) -> Tensor:
        def means(field: Tensor) -> Tensor:
            sums = field.new_zeros(len(field), self._parts, field.shape[2])
            return sums.index_add(1, self.part.clamp(min=0), self._part_shares()[:, None] * field)

        return body_sense.observe(self._clock, state, means(state.x), means(state.v))

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        return {
            "radius": 0.4 / self._grid,  # neighbours half a cell apart leave no hole
            "fixed": shapes.obstacle_points(self._obstacles, self._grid, self.default_x.shape[1]),
            "is_liquid": self.is_liquid,
            "ground": boundaries.FLOOR / self._grid,
        }

    def _part_shares(self) -> Tensor:
        parts, is_seen = self.part.clamp(min=0), (self.part >= 0).to(self.dtype)
        return is_seen / is_seen.new_zeros(self._parts).index_add(0, parts, is_seen).clamp(min=1)[parts]

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        for name, size in (("muscle", self._muscle_actions), ("part", self._parts), ("_obstacle_kinds", 3)):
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
        self._check_stability(values)

    def _check_stability(self, values: Mapping[str, Tensor]) -> None:
        mu, lam = (elements.each(value, len(self.part)) for value in self._lame(values))
        stiffness = lam + torch.where(self.is_liquid, 2 / 3, 2) * mu
        speeds = (stiffness / elements.each(values["density"], len(self.part))).sqrt()
        crossed = self.dt * self._grid * (float(speeds.max()) if speeds.numel() else 0)
        if crossed > _COURANT_LIMIT * self.substeps:
            raise ValueError(
                f"Sound crosses {crossed / self.substeps:.3g} cells a substep, which is unstable: the limit is "
                f"{_COURANT_LIMIT}, and {_SAFE_COURANT} is safe. Use substeps={math.ceil(crossed / _SAFE_COURANT)}, "
                f"dt={self.dt * self.substeps * _SAFE_COURANT / crossed:.2g}, or a lower youngs_modulus."
            )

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
        return {
            "mu": mu / unit,
            "lam": lam / unit,
            "density": values["density"] / unit,
            "yield_strain": values["yield_strain"],
            "muscle_strength": values["muscle_strength"] * (self.muscle >= 0) / unit,
            "fibre": fibre / fibre.norm(dim=2, keepdim=True),
            "gravity": gravity if gravity.dim() > 1 else gravity[:, None] * down,
            "retained": torch.exp(-self.dt / self.substeps * values["damping"]),
            **{name: contact.finite(values[name]) for name in ("friction", "wall_friction")},
            "obstacle_friction": contact.finite(values["obstacle_friction"]),
            "obstacle_kinds": self._obstacle_kinds[None],
            "obstacle_shapes": self._obstacle_shapes[None],
            "material": self._material[None],
            "muscle": self.muscle.clamp(min=0)[None],
            "part": self.part.clamp(min=0)[None],
            "part_share": self._part_shares()[None],
        }


def _blocks_at_start(cells: int, limit: float, state: dl.State) -> int:
    _check_inside(state.x, limit)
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
