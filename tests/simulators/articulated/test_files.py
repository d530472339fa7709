"""Loading, refusing, saving and drawing."""

import sys

import imageio.v3 as imageio
import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.drawing.film import frames
from difflab.simulators import Articulated
from tests.helpers import close, run_program
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model

ROBOT = """<mujoco>{before}<worldbody><site name="fixed"/>{world}<body name="arm" pos="0 0 1" {body}>
<joint name="hinge" {joint}/><geom size="0.1" pos="0.3 0 0" {geom}/><site name="tip"/>
</body></worldbody>{after}</mujoco>"""
CORD = '<tendon><fixed name="cord" {}><joint joint="hinge" coef="1"/></fixed></tendon>'
ROPE = '<tendon><spatial {}><site site="fixed"/><site site="tip"/></spatial></tendon>'
IDLERS = "".join(
    f'<geom name="{k}" type="cylinder" size=".1 .1" pos="{k} 0 0" contype="0" conaffinity="0"/>'
    f'<site name="{k}" pos="{k} 1 0"/>'
    for k in (1, 2)
)
BELT = ROPE.replace("/><site", '/><geom geom="1" sidesite="1"/><geom geom="2" sidesite="2"/><site')


def model(**parts):
    empty = dict.fromkeys(("before", "world", "body", "joint", "geom", "after"), "")
    return mujoco.MjModel.from_xml_string(ROBOT.format(**empty | parts))


def driven(actuator):
    return {"after": f"<actuator><{actuator}/></actuator>"}


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("integrator implicit ", {"before": '<option integrator="implicit"/>'}),
        ("integrator discrete", {"before": '<option integrator="discrete"/>'}),
        ("primalnoslip", {"before": '<option><flag primalnoslip="enable"/></option>'}),
        ("override", {"before": '<option><flag override="enable"/></option>'}),
        ("sleep", {"before": '<option><flag sleep="enable"/></option>'}),
        ("fluidshape", {"before": '<option density="1"/>', "geom": 'fluidshape="ellipsoid"'}),
        ("flex", {"world": '<flexcomp name="f" count="2 2 1" dim="2"><edge equality="true"/></flexcomp>'}),
        ("polynomial stiffness", {"joint": 'stiffness="1 1"'}),
        ("polynomial damping", {"joint": 'damping="1 1"'}),
        ("surfacevel", {"geom": 'surfacevel="1 0 0 0 0 0"'}),
        ("adhesion", {"geom": 'adhesion="1"'}),
        ("wrapping chain", {"world": IDLERS, "after": BELT.format('stiffness="1"')}),
        ("armature of a spatial tendon", {"after": ROPE.format('armature="1"')}),
        (r"actuatorfrcrange \('cord'\)", {"after": CORD.format('actuatorfrcrange="-1 1"')}),
        ("dyntype user", driven('general joint="hinge" dyntype="user"')),
        ("gaintype dcmotor", driven('dcmotor joint="hinge" motorconst="1" resistance="1"')),
        ("so3 transmission", {"joint": 'type="ball"', **driven('orientation joint="hinge"')}),
        ("polynomial damping", driven('motor joint="hinge" damping="1 1"')),
        ("jointinparent", {"joint": 'type="ball"', **driven('motor jointinparent="hinge"')}),
    ],
)
def test_what_would_change_the_motion_is_refused_by_its_name(name, parts):
    m = model(**parts)
    with pytest.raises(ValueError, match=f"does not simulate: .*{name}"):
        Articulated(m)


def test_what_changes_nothing_is_passed_over():
    option = '<option solver="PGS" iterations="1" tolerance="0.1"><flag energy="enable" warmstart="disable"/></option>'
    more = {"before": option, "after": ROPE.format("") + '<sensor><jointpos joint="hinge"/></sensor>'}
    robots = [Articulated(model(joint='axis="0 1 0"', **parts), dtype=torch.float64) for parts in ({}, more)]
    close(*(dl.rollout(robot, robot.initial_state(), 20).qpos for robot in robots))


def test_a_bad_file_or_argument_names_its_cause(tmp_path, monkeypatch):
    (broken := tmp_path / "brökén robot.xml").write_text("<mujoco><worldbody><gem/></worldbody></mujoco>")
    with pytest.raises(ValueError, match=r"(?s)brökén robot\.xml.*gem"):
        Articulated(broken)
    with pytest.raises(FileNotFoundError, match=r"missing\.xml"):
        Articulated(tmp_path / "missing.xml")
    with pytest.raises(ValueError, match="from_xml_string"):
        Articulated("<mujoco/>")
    with pytest.raises(ValueError, match="no joint"):
        Articulated(mujoco.MjModel.from_xml_string("<mujoco/>"))
    for given, message in (
        ({"body_mas": [0, 1]}, "body_mass"),
        ({"body_mass": [1.0]}, r"body_mass must have shape \(2,\)"),
        ({"body_mass": [0, -1]}, "at least 0"),
        ({"geom_solref": [[0.02, -1]]}, "positive time"),
        ({"body_quat": torch.zeros(2, 4)}, "all zeros"),
        ({"integrator": "rk4"}, "RK4"),
        ({"timestep": 0}, "timestep must be"),
    ):
        with pytest.raises(ValueError, match=message):
            Articulated(model(), **given)
    weightless = Articulated(model(), body_mass=[0, 0], body_inertia=torch.zeros(2, 3))
    with pytest.raises(ValueError, match="moves no mass"):
        weightless(weightless.initial_state())
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ImportError, match=r"pip install 'difflab\[robots\]'"):
        Articulated(broken)


def test_the_model_is_copied_and_a_step_has_its_substeps():
    m = model(joint='axis="0 1 0"')
    robot = Articulated(m, substeps=5, timestep=0.001, integrator="RK4", dtype=torch.float64)
    m.opt.timestep, m.opt.integrator = 0.001, 1
    run = oracle.Run(m, m.qpos0, np.zeros(1), np.zeros((50, 0)))
    m.body_ipos[:] = 1
    assert robot.dt == 0.005
    close(dl.rollout(robot, robot.initial_state(), 10).qpos[:, 0], torch.tensor(run.qpos[::5]))


def test_a_spec_is_copied_and_a_floor_is_where_a_free_robots_keyframe_expects_it():
    text = "<mujoco><worldbody><body><freejoint/><geom size='0.1'/></body></worldbody>{}</mujoco>"
    for key, height in (("", -0.10001), ('<keyframe><key qpos="0 0 0.1 1 0 0 0"/></keyframe>', 0)):
        spec = mujoco.MjSpec.from_string(text.format(key))
        robot = Articulated(spec, floor=True)
        assert robot.body_pos[robot.index("body", "floor"), 2] == pytest.approx(height)
        assert len(spec.geoms) == 1


def test_the_range_of_actions_is_that_of_the_controls():
    motors = '<actuator><motor joint="hinge" ctrlrange="-2 30"/><motor joint="hinge"/></actuator>'
    least, most = Articulated(model(after=motors)).action_range()
    assert (least.tolist(), most.tolist()) == ([-2, -np.inf], [30, np.inf])


def test_poses_have_the_parameters_of_each_environment_of_their_run():
    robot, heights = Articulated(model()), torch.tensor([2.0, 3.0], requires_grad=True)
    given = {"body_pos": heights[:, None, None] * robot.body_pos}
    path = dl.rollout(robot, robot.initial_state(2), 1, parameters=given)
    assert robot.poses(path)[0][:, :, 1, 2].tolist() == [[2, 3]] * 2
    assert robot.poses(path[-1], {"gravity": [0, 0, 0]})[0][:, 1, 2].tolist() == [2, 3]
    assert robot.poses(path[-1], {"body_pos": robot.body_pos})[0][:, 1, 2].tolist() == [1, 1]
    assert torch.autograd.grad(robot.poses(path[-1])[0].sum(), heights)[0].tolist() == [1, 1]


@pytest.mark.parametrize("source", ["half_cheetah", "humanoid", *range(0, 12, 2)])
def test_mujoco_on_a_saved_fit_gives_the_fitted_rollout(source, tmp_path):
    """The cheetah's file has settotalmass, and both have inertiafromgeom."""
    m = oracle.gymnasium_model(source) if isinstance(source, str) else random_model(source)
    mass = torch.nn.Parameter(torch.tensor(m.body_mass) * (1 + torch.rand(m.nbody)))
    robot, run = Articulated(m, body_mass=mass), oracle.wander(m, 0, 60)
    more = {name: 1.1 * getattr(m, name) for name in ("geom_size", "body_pos", "body_inertia", "dof_armature")}
    saved = oracle.converged(mujoco.MjModel.from_xml_path(str(robot.save(tmp_path / "fit.xml", more))))
    start = robot.initial_state(qpos=run.qpos[40], qvel=run.qvel[40])
    path = dl.rollout(robot, start, 20, actions=run.ctrl[40:, None], parameters=more)
    close(path.qvel[:, 0], torch.tensor(oracle.Run(saved, run.qpos[40], run.qvel[40], run.ctrl[40:]).qvel), 1e-7)


def test_what_mjcf_cannot_hold_is_not_saved(tmp_path):
    robot = Articulated(model(joint='type="ball"'))
    for given, message in (
        ({"dof_damping": [1, 2, 3]}, "differ in damping"),
        ({"geom_size": [[0, 0, 0]]}, "MuJoCo would refuse"),
        ({"body_inertia": [[0] * 3, [1, 1, 3]]}, "'arm'"),
    ):
        with pytest.raises(ValueError, match=message):
            robot.save(tmp_path / "fit.xml", given)
    assert not list(tmp_path.iterdir())


def test_a_film_shows_solids_in_depth_and_follows_the_right_environment(tmp_path):
    world = '<geom type="plane" size="1 1 1"/>'
    world += '<geom type="box" size="0.17 0.01 0.17" pos="0.37 -0.15 1.05" rgba="0 0 1 1" contype="0"/>'
    robot = Articulated(model(world=world, joint='axis="0 1 0"', geom='rgba="1 0 0 1" contype="0"'))
    path = dl.rollout(robot, robot.initial_state(qpos=[[3.0], [0.0]]), 200, every=50)
    red = [((p[..., 0] > 60) & (p[..., 2] < 20)).sum() for p in map(np.array, frames(robot, path, 1))]
    assert red[0] == 0  # behind the blue board
    assert red[-1] > 2000
    assert len(imageio.imread(dl.film(robot, path, tmp_path / "arm.gif"), index=None)) == 5


@pytest.mark.slow
def test_loading_leaves_no_log_behind(tmp_path):
    """MuJoCo warns of this file's settotalmass."""
    run_program(
        tmp_path, f"import difflab.simulators as s; s.Articulated({str(oracle.GYMNASIUM / 'half_cheetah.xml')!r})"
    )
    assert not list(tmp_path.glob("*.TXT"))
