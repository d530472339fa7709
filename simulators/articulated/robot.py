"""`Articulated`: the arguments, checks and methods around a robot's step."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.errors import RangeError
from difflab.language import Device, Quantity
from difflab.migration import robots
from difflab.simulators.articulated.model import derived, meshes, optional, poses, saving
from difflab.simulators.articulated.model import inputs as layout
from difflab.simulators.articulated.model.invweights import ONLY_SLIDES
from difflab.simulators.articulated.model.loading import PLANE, load
from difflab.simulators.articulated.model.quaternions import rates
from difflab.simulators.articulated.model.refusals import INTEGRATORS, refuse_parameters
from difflab.simulators.articulated.reach import derive_reach, reaches_of_bodies
from difflab.simulators.articulated.sensing.measurement import Measurement, body_poses
from difflab.simulators.articulated.sensing.observation import Observation
from difflab.simulators.articulated.step import StepBuilder

_NOT_NEGATIVE = (
    *("body_mass", "body_inertia", "geom_size", "geom_friction", "pair_friction"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "tendon_damping", "tendon_frictionloss"),
)
_OPTIONAL_NOT_NEGATIVE = (
    *("actuator_cranklength", "actuator_delay"),
    *("actuator_armature", "actuator_damping", "tendon_armature"),
)
_QUATERNIONS = "body_quat", "body_iquat", "geom_quat"
_SOLREFS = (
    "geom_solref",
    "pair_solref",
    "jnt_solref",
    "dof_solref",
    "eq_solref",
    "tendon_solref_lim",
    "tendon_solref_fri",
)
_PARAMETERS = (
    *_NOT_NEGATIVE,
    *_QUATERNIONS,
    *_SOLREFS,
    *(name.replace("solref", "solimp") for name in _SOLREFS),
    *("body_pos", "body_ipos", "geom_pos", "geom_margin", "pair_margin", "jnt_stiffness", "tendon_stiffness"),
    *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "gravity"),
)


class Articulated(dl.Simulator):
    """A robot from MuJoCo's files, with MuJoCo's physics and its gradient.

    State: `qpos`, (batch, nq), and `qvel`, (batch, nv); then `act`, `mocap_pos`, `mocap_quat` and `ctrl_history`, if
    the robot has activations, mocap bodies or delays. Action: its `inputs`. Observation: the state's fields, flattened.

    Args:
        model: The path of an MJCF or URDF file, or a `mujoco.MjModel` or `MjSpec`, which is copied.
        inputs: What an action is made of, flattened and joined in this order: any of "ctrl", "mocap_pos",
            "mocap_quat", "qfrc_applied" and "xfrc_applied".
        substeps: How many of the model's timesteps make a step.
        timestep: In place of the model's.
        integrator: "Euler", "implicitfast" or "RK4", in place of the model's.
        free_base: Gives a URDF's base a free joint. Otherwise it is fixed to the world.
        floor: Adds a plane under the robot.
        observation: The names of sensors and of `measure`'s arrays, for a policy to see in place of the state. If any
            needs forces, the state also has the `last_action`, with which they are found.
        impacts: What derivatives follow through contacts and limits: the outcome's "trend", or the "exact" slope of the
            steps, which second derivatives need. Values are the same.
        reach: Geoms that are nearer than this have the derivatives of a weak contact before they touch. Values are the
            same. A dict gives it by bodies' names, and a pair then has the lesser of the two.
        parameters: Values to use in place of the model's, with MuJoCo's names and shapes, such as `body_mass`.
            An `nn.Parameter` is learned. `parameter_values()` lists them all.
    """

    _observed: tuple[str, ...] = ()

    def __init__(
        self,
        model: str | os.PathLike[str] | Any,
        *,
        inputs: Sequence[str] = ("ctrl",),
        substeps: int = 1,
        timestep: float | None = None,
        integrator: str | None = None,
        free_base: bool = False,
        floor: bool = False,
        observation: Sequence[str] | None = None,
        impacts: str = "trend",
        reach: float | Mapping[str, float] = 0.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        **parameters: Quantity,
    ) -> None:
        arguments.one_of("impacts", impacts, ("trend", "exact"))
        self._impacts = impacts
        options: dict[str, Any] = {}
        if timestep is not None:
            options["timestep"] = dl.constant("timestep", timestep, "Pass a number").numpy()
            dl.Allowed(above=0).check("timestep", torch.tensor(options["timestep"])[None])
        if integrator is not None:
            arguments.one_of("integrator", integrator, INTEGRATORS)
            options["integrator"] = integrator
        self._model = m = load(model, options, free_base, floor)
        for name in parameters:
            arguments.one_of("parameter", name, (*_PARAMETERS, *optional.NAMES))
        m.inputs, m.optional = layout.checked(m, inputs), optional.chosen(m, parameters)
        self._reaches = reaches_of_bodies(m, reach)
        if observation is not None:
            self._observed = Observation.checked(observation)
        self._tables = derived.tables_of(m)
        self._observation = Observation(m, self._tables, self._observed)
        names = *_PARAMETERS, *m.optional
        super().__init__(
            state=layout.default_state(m) | self._observation.fields,
            parameters={name: arguments.floats(parameters.get(name, getattr(m, name))) for name in names},
            stages=(),
            dt=float(m.timestep) * arguments.count("substeps", substeps),
            substeps=substeps,
            limit=1e10,  # MuJoCo's
            dtype=dtype,
            device=device,
        )
        self.parameter_values()
        if "site_pos" in names:
            self.register_load_state_dict_pre_hook(robots.add_stored_sites)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        """The tables are made again, so that a pickle does not depend on their layout."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_tables", "_observation")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = robots.model(state["_model"])
        super().__setstate__(robots.attributes(state) | {"_model": model, "_tables": derived.tables_of(model)})
        self._observation = Observation(model, self._tables, self._observed)

    @property
    def impacts(self) -> str:
        return self._impacts

    @property
    def _has_reach(self) -> bool:
        return bool(self._reaches.any() and len(self._tables["_collider"]))

    def initial_state(self, batch: int = 1, *, keyframe: str | int | None = None, **fields: Quantity) -> dl.State:
        """A state at step 0, from the defaults or the `keyframe` with that name or number, and any `fields`."""
        stored = {} if keyframe is None else layout.keyframe_state(self._model, keyframe)
        if keyframe is not None and "last_action" in self._observation.fields:
            stored["last_action"] = layout.keyframe_action(self._model, keyframe)
        return super().initial_state(batch, **stored | fields)

    def keyframe_action(self, keyframe: str | int) -> Tensor:
        """(action_size,): the `inputs` as a keyframe has them. Applied forces are zero."""
        return poses.like(self.gravity, layout.keyframe_action(self._model, keyframe))

    def index(self, kind: str, name: str) -> int:
        """The number of the "body", "joint", "geom", "site", "tendon", "actuator" or "sensor" with this name."""
        arguments.one_of("kind", kind, ("body", "joint", "geom", "site", "tendon", "actuator", "sensor"))
        names: list[str] = self._model.names["jnt" if kind == "joint" else kind]
        arguments.one_of(kind, name, [known for known in names if known])
        return names.index(name)

    def poses(
        self, state: dl.State | dl.Trajectory, parameters: Mapping[str, Quantity] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each body's place and quaternion, as MuJoCo's `xpos` and `xquat`: (batch, nbody, 3 or 4).

        Those of a trajectory have time first. The parameters are those of its rollout, but for any in `parameters`.
        """
        no_action = self.gravity.new_zeros(1, self.action_size)
        return body_poses(dl.Meter(self, state, no_action, parameters))

    def measure(
        self,
        state: dl.State | dl.Trajectory,
        action: Quantity | None = None,
        parameters: Mapping[str, Quantity] | None = None,
    ) -> Measurement:
        """What `mj_forward` gives, with gradients: `sensordata`, `xpos`, `site_xpos`, `cfrc_ext` and so on.

        Forces and accelerations depend on the `action`, (batch, action_size). A trajectory takes its own by default,
        and a state its `last_action` if it has one, or else zero, with its mocap bodies where they are.
        The parameters are as for `poses`.
        """
        if action is None and isinstance(state, dl.State) and hasattr(state, "last_action"):
            action = layout.holding_mocap(self._model, state, state.last_action)
        return Measurement(dl.Meter(self, state, action, parameters))

    def save(self, path: str | os.PathLike[str], parameters: Mapping[str, Quantity] | None = None) -> Path:
        """Write the robot as MJCF, with its parameters as they are now, or else as given.

        MuJoCo then simulates it as difflab does. All else in the model is kept. Files of meshes and textures that are
        not where the new file would look for them are copied into a folder beside it.
        """
        values = {
            name: value[0].detach().double().cpu().numpy() for name, value in self.parameter_values(parameters).items()
        }
        for name, value in values.items():  # what float32 has only rounded keeps its digits
            loaded = getattr(self._model, name)
            values[name] = np.where(torch.tensor(loaded).to(self.dtype).numpy() == value, loaded, value)
        if not self._tables["_has_fluid"]:  # these do not move such a body, and would change the rule for its invweight
            only_slides = self._model.body_simple[:, None] == ONLY_SLIDES
            values |= {
                n: np.where(only_slides, getattr(self._model, n), values[n]) for n in ("body_ipos", "body_iquat")
            }
        return saving.save(self._model, values, path)

    @dl.hook
    def action_range(self) -> tuple[Quantity, Quantity]:
        """Each actuator's `ctrlrange`, or no bound if it is not `ctrllimited`. A quaternion is within ±1."""
        least, most = layout.action_bounds(self._model).T
        return poses.like(self.gravity, least), poses.like(self.gravity, most)

    @dl.hook
    def neutral_action(self, state: dl.State) -> Quantity:
        """Zero, but mocap bodies stay where the state has them."""
        return layout.holding_mocap(self._model, state)

    @dl.hook
    def tangent_basis(self, state: dl.State) -> Mapping[Any, Tensor]:
        """MuJoCo's: `qpos` changes as it would with each entry of `qvel`. A mocap pose that is no input is fixed."""
        m, starts = self._model, self._tables["quaternion_qpos"].tolist()
        basis: dict[Any, Tensor] = {("qpos", at): rates(state.qpos[:, at : at + 4]) for at in starts}
        for k in range(len(layout.mocap_bodies(m))):
            fixed = state.qpos.new_zeros(1, 4, 0)
            basis["mocap_quat", 4 * k] = rates(state.mocap_quat[:, k]) if "mocap_quat" in m.inputs else fixed
            basis |= {} if "mocap_pos" in m.inputs else {("mocap_pos", 3 * k): fixed[:, :3]}
        return basis

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        m = self._model
        shapes = list(meshes.visible(m, self.parameter_values()["geom_size"][0].detach().double().cpu().numpy()))

        @torch.no_grad()
        def placed(state: dl.State) -> tuple[Any, Any]:
            """Each geom's place, and its axes as rows, with the parameters of this simulator."""
            fields = {
                name: getattr(state, name) for name in ("qpos", "mocap_pos", "mocap_quat") if hasattr(state, name)
            }
            seen = self.measure(self.initial_state(**fields))
            places, axes = (found[0].double().cpu().numpy() for found in (seen.geom_xpos, seen.geom_xmat))
            return places, axes.reshape(-1, 3, 3).swapaxes(1, 2)

        def meshes_of(state: dl.State) -> list[Any]:
            places, axes = placed(state)
            return [
                (places[g] + vertices @ axes[g], triangles, m.geom_colour[g, :3]) for g, vertices, triangles in shapes
            ]

        places, axes = placed(self.initial_state())
        return {"meshes": meshes_of, "planes": [(places[g], axes[g, 2]) for g in np.flatnonzero(m.geom_type == PLANE)]}

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        builder = StepBuilder(
            self._model, self._tables, follows_trend=self._impacts == "trend", has_reach=self._has_reach
        )
        return self._observation.added_to(builder.step())

    @dl.hook
    def drop_surrogates(self) -> None:
        self._impacts, self._reaches = "exact", 0 * self._reaches

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        not_negative = *_NOT_NEGATIVE, *_OPTIONAL_NOT_NEGATIVE
        return {
            name: dl.Allowed(getattr(self._model, name).shape, least=0 if name in not_negative else -np.inf)
            for name in (*_PARAMETERS, *self._model.optional)
        }

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        refuse_parameters(self._model, values)
        for name in values.keys() & {*_QUATERNIONS, "site_quat"}:
            if not values[name].any(-1).all():
                raise RangeError(f"{name} has a quaternion that is all zeros. No rotation is (1, 0, 0, 0).")
        for name in _SOLREFS:
            if ((values[name] > 0).sum(-1) == 1).any():
                raise RangeError(
                    f"Each {name} must be a positive time and damping ratio, or minus a stiffness and a damping."
                )

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        found = derived.derive(self._model, self._tables, values) | self._observation.derive(values)
        found |= derive_reach(self._model, self._tables, found, self._reaches) if self._has_reach else {}
        laws = "pair_softness", "pair_friction", "row_softness"
        return found | {"varies_law": any(found[name].requires_grad for name in laws)}
