"""`save` keeps all that a model has. Its compiled arrays are the judge."""

import shutil
from pathlib import Path

import mujoco
import numpy as np
import PIL.Image
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.helpers import close
from tests.second_release import LEG
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import Maker
from tests.test_stored_files import of_second_release

WEDGE = "v 0 0 0\nv {} 0 0\nv 0 .2 0\nv 0 0 .3\nvt 0 0\nvt 1 0\nvt 0 1\n"
WEDGE += "".join(f"f {a}/1 {b}/2 {c}/3\n" for a, b, c in ("132", "124", "143", "234"))
SIDES = " ".join(f'file{side}="wood.png"' for side in ("right", "left", "up", "down", "front", "back"))
FILES = {
    "meshes/wedge.obj": WEDGE.format(0.1),
    "parts/wedge.obj": WEDGE.format(0.15),
    "parts/assets.xml": '<mujoco><asset><mesh name="included" file="../parts/wedge.obj"/></asset></mujoco>',
    "hand/stl/finger.obj": WEDGE.format(0.05),
    "hand/hand.xml": """<mujoco><compiler meshdir="stl"/><asset><mesh file="finger.obj"/></asset>
        <worldbody><body name="finger"><joint damping="0.1"/><geom type="mesh" mesh="finger" contype="0"
        conaffinity="0"/></body></worldbody></mujoco>""",
    "robot.xml": f"""<mujoco model="røbot"><compiler meshdir="meshes" texturedir="pictures"/>
      <include file="parts/assets.xml"/>
      <option iterations="7" solver="CG" magnetic="1 2 3"><flag energy="enable" warmstart="disable"/></option>
      <size nuserdata="3"/><visual><global offwidth="99"/><headlight active="0"/></visual><statistic extent="3"/>
      <default><default class="limb"><joint damping="0.3" user="1 2"/></default></default>
      <asset>
        <mesh file="wedge.obj" scale="1 2 1"/><model name="hand" file="hand/hand.xml"/>
        <hfield name="hill" nrow="2" ncol="3" size="1 1 1 1" elevation="0 1 2 3 4 6"/>
        <texture type="skybox" builtin="gradient" width="4" height="4" rgb1="1 0 0"/>
        <texture type="2d" file="wood.png"/><texture name="cube" {SIDES}/><texture name="same" file="wood.png"/>
        <material name="wood" texture="wood" texrepeat="2 3" reflectance="0.2"/>
      </asset>
      <deformable><skin name="skin" vertex="0 0 0 1 0 0 0 1 0" face="0 1 2" material="wood">
        <bone body="arm" bindpos="0 0 1" bindquat="1 0 0 0" vertid="0 1 2" vertweight="1 1 1"/></skin></deformable>
      <worldbody>
        <light pos="0 0 3" mode="targetbody" target="arm" diffuse="0.1 0.2 0.3"/>
        <camera name="side" pos="0 -2 0" euler="90 0 0" sensorsize="0.01 0.01" focal="0.02 0.02" resolution="8 8"/>
        <geom name="floor" type="plane" size="1 1 1" material="wood"/><site name="hook" pos="0 0 2"/>
        <geom type="hfield" hfield="hill" contype="0" conaffinity="0"/>
        <body name="arm" pos="0 0 1" euler="0 10 20" childclass="limb">
          <joint name="hip" axis="0 1 0" range="-30 40"/>
          <geom name="bar" type="capsule" fromto="0 0 0 .3 0 0" size=".03"/>
          <geom type="mesh" mesh="wedge" pos="0.1 0 0" euler="30 0 0"/><geom type="mesh" mesh="included"/>
          <site name="tip" type="box" size=".01 .02 .03" pos=".3 0 0"/><camera fovy="30" mode="trackcom"/>
          <attach model="hand" body="finger" prefix="left_"/>
        </body>
        <body name="toy" pos="1 0 0.1"><freejoint {{align}}/><geom type="box" size=".1 .05 .1" pos=".01 0 0"/></body>
      </worldbody>
      <contact><pair geom1="floor" geom2="bar"/><exclude body1="arm" body2="toy"/></contact>
      <tendon><spatial name="rope" width="0.02"><site site="hook"/><site site="tip"/></spatial></tendon>
      <actuator><position name="servo" joint="hip" kp="3" dampratio="1" inheritrange="1"/></actuator>
      <sensor>
        <jointpos joint="hip" noise="0.1"/><touch name="touch" site="tip" cutoff="2"/><clock/><tendonpos tendon="rope"/>
        <framepos objtype="xbody" objname="toy" reftype="site" refname="tip"/><user dim="2" needstage="vel"/>
        <contact geom1="floor" data="found force" num="2"/><rangefinder site="tip"/><actuatorfrc actuator="servo"/>
      </sensor>
      <keyframe><key name="home" time="2" ctrl="0.1" qpos=".3 .2 1 0 .5 1 0 0 0"/></keyframe>
      <custom><numeric name="gain" data="2 3"/><text name="note" data="hello"/>
        <tuple name="both"><element objtype="body" objname="arm" prm="2"/></tuple></custom>
    </mujoco>""",
}
# Where files were; what follows from a mesh's frame, which is only fixed up to rounding; and what is tuned for speed.
IGNORED = ("name", "bvh_", "mesh_poly", "mesh_graph", "mesh_hull", "mesh_extrema", "mesh_normal", "mesh_facenormal")
IGNORED += ("_sizes", "mesh_scale", "mesh_bvh", "body_bvh")


def written(folder, align=""):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text.replace("{align}", align), encoding="utf-8")
    (folder / "pictures").mkdir()
    PIL.Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).save(folder / "pictures/wood.png")
    return folder / "robot.xml"


def compiled(path):
    return mujoco.MjModel.from_xml_path(str(path))


def differences(m, other):
    names = (name for name in dir(m) if isinstance(getattr(m, name), np.ndarray))
    pairs = {name: (getattr(m, name), getattr(other, name)) for name in names if not name.startswith(IGNORED)}
    pairs["tex_colorspace"] = m.tex_colorspace.clip(1), other.tex_colorspace.clip(1)  # "auto" means linear
    found = {n for n, (a, b) in pairs.items() if a.shape != b.shape or not np.allclose(a, b, 1e-5, 1e-6)}
    found |= {name for name in ("opt", "vis", "text_data", "nuserdata") if getattr(m, name) != getattr(other, name)}
    assert set(m.names.split(b"\0")) <= set(other.names.split(b"\0"))
    assert m.stat.extent == pytest.approx(other.stat.extent)
    return {name for name in found if not name.endswith(("pathadr", "contenttypeadr"))}


def test_saving_over_the_file_keeps_everything_and_adds_no_file(tmp_path):
    before, files = compiled(path := written(tmp_path)), set(tmp_path.rglob("*"))
    assert differences(before, compiled(Articulated(path).save(path))) == set()
    assert set(tmp_path.rglob("*")) == files
    assert 'class="limb"' in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("source", ["file", "model", "aligned file"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_saving_elsewhere_keeps_everything_once_the_source_is_gone(source, is_fitted, tmp_path):
    m = compiled(path := written(tmp_path / "source", 'align="true"' * (source == "aligned file")))
    robot = Articulated(m if source == "model" else path, dtype=torch.float64)
    shutil.rmtree(tmp_path / "source")
    fit = (
        {"body_mass": 2 * m.body_mass, "body_ipos": m.body_ipos + 0.01 * (m.body_mass[:, None] > 0)}
        if is_fitted
        else {}
    )
    saved = compiled(robot.save(tmp_path / "fit.xml", fit))
    for name, value in fit.items():
        getattr(m, name)[:] = value
    derived = differences(m, saved) - set(fit)
    assert not fit or np.allclose(saved.body_mass, m.body_mass)
    kept = ("actuator_bias", "sensor", "tex", "mat", "key", "light_d", "cam_fovy", "mesh", "geom_size", "opt", "skin")
    assert {name for name in derived if not is_fitted or name.startswith(kept)} == set()


def test_a_file_keeps_its_notation_and_its_masses_when_sizes_change(tmp_path):
    m = compiled(path := written(tmp_path))
    saved = compiled(Articulated(path).save(path, {"geom_size": 2 * m.geom_size}))
    assert np.allclose(saved.body_mass, m.body_mass)
    assert np.allclose(saved.actuator_biasprm, m.actuator_biasprm)
    assert np.allclose(saved.geom("bar").size, 2 * m.geom("bar").size)
    assert 'class="limb"' in path.read_text(encoding="utf-8")


def test_a_urdf_is_saved_as_mjcf_and_never_over_itself(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("arm.urdf"), tmp_path))
    robot, text = Articulated(path), path.read_text()
    saved = Articulated(robot.save(tmp_path / "arm.xml"))
    ctrl = torch.linspace(-9, 9, 150).reshape(50, 1, 3)
    assert torch.equal(*(dl.rollout(own, own.initial_state(), 50, actions=ctrl).qpos for own in (robot, saved)))
    with pytest.raises(ValueError, match=r"\.xml"):
        robot.save(path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "source",
    ["half_cheetah", "humanoid", 0, 2, 4, *(pytest.param(k, marks=pytest.mark.slow) for k in range(10, 60, 6))],
)
def test_mujoco_on_a_file_with_every_parameter_fitted_gives_the_fitted_rollout(source, tmp_path):
    """The cheetah's file has settotalmass, and both have inertiafromgeom."""
    path = oracle.GYMNASIUM / f"{source}.xml"
    if isinstance(source, int):
        (path := tmp_path / "robot.xml").write_text(Maker(source).xml())
    robot, m = Articulated(path, dtype=torch.float64, timestep=0.003), oracle.converged(compiled(path))
    fit, run = {name: 1.01 * value for name, value in robot.parameter_values().items()}, oracle.wander(m, 0, 60)
    saved = oracle.converged(compiled(robot.save(tmp_path / "fit.xml", fit)))
    start = robot.initial_state(qpos=run.qpos[40], qvel=run.qvel[40])
    found = dl.rollout(robot, start, 20, actions=run.ctrl[40:, None], parameters=fit).qvel[:, 0]
    close(found, torch.tensor(oracle.Run(saved, run.qpos[40], run.qvel[40], run.ctrl[40:]).qvel), 1e-7)
    assert ("<default>" in (tmp_path / "fit.xml").read_text()) == isinstance(source, str)


def test_a_robot_that_the_second_release_pickled_is_saved(tmp_path):
    robot = of_second_release()["saved"]["robot"][1][0]
    saved = compiled(robot.save(tmp_path / "leg.xml"))
    assert differences(mujoco.MjModel.from_xml_string(LEG), saved) == set()


def test_a_file_that_is_saved_over_keeps_its_comments(tmp_path):
    file = tmp_path / "arm.xml"
    file.write_text("""<!-- licence --><mujoco><!-- one --><worldbody><!-- two --><body name="arm"><joint/>
        <!-- three --><geom size=".1"/><!-- four --></body></worldbody></mujoco>""")
    for _ in range(2):
        Articulated(file).save(file, {"dof_damping": [0.5]})
        text = file.read_text()
        assert [text.count(f" {word} ") for word in ("licence", "one", "two", "three", "four")] == [1] * 5
        places = [text.index(part) for part in ("two", "<body", "three", "<geom", "four", "</body")]
        assert places == sorted(places)
    assert mujoco.MjModel.from_xml_path(str(file)).dof_damping[0] == 0.5
