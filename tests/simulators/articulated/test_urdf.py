"""URDF as ROS writes it."""

import shutil

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import Articulated

BOX = '<collision><geometry><box size="0.2 0.2 0.2"/></geometry></collision>'
TETRAHEDRON = "v 0 0 0\nv 0.1 0 0\nv 0 0.1 0\nv 0 0 0.1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
IN_MILLIMETRES = """<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit meter="0.001" name="mm"/><up_axis>Z_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh><source id="s">
<float_array id="a" count="12">0 0 0 100 0 0 0 100 0 0 0 100</float_array>
<technique_common><accessor source="#a" count="4" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="4"><input semantic="VERTEX" source="#v" offset="0"/><p>0 2 1 0 1 3 0 3 2 1 2 3</p></triangles>
</mesh></geometry></library_geometries><library_visual_scenes><visual_scene id="w">
<node><translate>0 0 -300</translate><instance_geometry url="#g"/></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#w"/></scene></COLLADA>"""


def link(name, *parts, mass=1, moments=(0.01, 0.01, 0.01)):
    inertia = '<inertia ixx="{}" iyy="{}" izz="{}" ixy="0" ixz="0" iyz="0"/>'.format(*moments)
    inertial = "" if mass is None else f'<inertial><mass value="{mass}"/>{inertia}</inertial>'
    return f'<link name="{name}">{inertial}{"".join(parts)}</link>'


def joint(parent, child, *parts, kind="continuous"):
    ends = f'<parent link="{parent}"/><child link="{child}"/>'
    return f'<joint name="to_{child}" type="{kind}">{ends}{"".join(parts)}</joint>'


def mesh(name, role="collision"):
    return f'<{role}><geometry><mesh filename="{name}"/></geometry></{role}>'


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'\n<?xml version="1.0"?><!-- a -- b --><robot name="r">{"".join(parts)}</robot>')
    return path


def load(folder, *parts, **options):
    return Articulated(write(folder / "robot.urdf", *parts), dtype=torch.float64, **options)


def test_fixed_links_keep_their_names_and_those_with_no_inertial_weigh_nothing(tmp_path):
    ankle = joint("calf", "foot", '<origin xyz="0, 0, -0.2"/>', kind="fixed")
    gazebo = "<gazebo><sensor:camera/></gazebo>"
    leg = load(tmp_path, link("hip"), link("calf"), link("foot", BOX, mass=None), joint("hip", "calf"), ankle, gazebo)
    foot = leg.index("body", "foot")
    assert leg.poses(leg.initial_state())[0][0, foot].tolist() == [0, 0, -0.2]
    assert leg.body_mass[foot] == 0


def test_a_joint_always_moves_some_mass(tmp_path):
    links = link("a"), link("yoke", BOX, mass=0), link("b"), link("shape", BOX, mass=None), link("empty", mass=None)
    joints = joint("a", "yoke"), joint("yoke", "b", '<axis xyz="0 1 0"/>'), joint("b", "shape"), joint("b", "empty")
    robot = load(tmp_path, *links, *joints)
    masses = [robot.body_mass[robot.index("body", name)].item() for name in ("yoke", "shape", "empty")]
    assert masses == pytest.approx([0, 8, 0.01], abs=1e-8)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.tuples(*[st.sampled_from([0, 0.001, 0.3, 0.4, 0.5, 2])] * 3))
def test_any_inertia_loads_and_a_possible_one_stays(tmp_path_factory, moments):
    robot = load(tmp_path_factory.mktemp("urdf"), link("a", moments=moments), free_base=True)
    found, moments = np.sort(robot.body_inertia[1].numpy()), np.sort(moments)
    assert found[2] == pytest.approx(moments[2], abs=1e-7)
    if moments[2] <= moments[0] + moments[1]:
        assert found == pytest.approx(moments, abs=1e-7)


def test_motors_follow_transmissions_or_else_efforts(tmp_path):
    limit, mimic = '<limit effort="{}"/>'.format, '<mimic joint="to_b"/>'
    parts = [*map(link, "abcde"), joint("a", "b", limit(3)), joint("b", "c", limit(4), mimic)]
    parts += [joint("c", "d", limit(0)), joint("d", "e", limit(5))]
    assert load(tmp_path, *parts).action_range()[1].tolist() == [3, 5]
    driven = load(tmp_path, *parts, *(f'<transmission><joint name="to_{name}"/></transmission>' for name in "dc"))
    assert driven.action_range()[0].tolist() == [-4, -np.inf]
    assert driven.index("actuator", "to_d") == 1


@pytest.mark.parametrize("base", ["post", "world"])
def test_a_fixed_base_does_not_touch_its_first_link(tmp_path, base):
    links = link(base, BOX), link("hinge"), link("leaf", BOX)
    door = load(tmp_path, *links, joint(base, "hinge"), joint("hinge", "leaf", kind="fixed"))
    end = dl.rollout(door, door.initial_state(qvel=[0.8]), 50, actions=torch.zeros(50, 1, 0))[-1]
    assert end.qvel.item() == pytest.approx(0.8)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [0, 0.3])
def test_links_that_overlap_at_rest_do_not_jam_their_joints_and_others_still_touch(tmp_path, lower):
    limit, start = f'<limit lower="{lower}" upper="2"/>', f'<origin xyz="{-lower} 0.05 0"/>'
    links = link("trunk", BOX), link("hip"), link("thigh", BOX), link("stop", BOX)
    joints = joint("trunk", "hip", start), joint("hip", "thigh", limit, kind="prismatic")
    stop = joint("trunk", "stop", '<origin xyz="0.8 0 0"/>', kind="fixed")
    leg = load(tmp_path, *links, *joints, stop)
    path = dl.rollout(leg, leg.initial_state(qpos=[0, lower], qvel=[0, 1]), 400)
    assert path.qvel[100, 0].tolist() == pytest.approx([0, 1])
    assert path.qpos[-1, 0, 1] < lower + 0.62


@pytest.mark.slow
def test_a_strong_motor_drives_a_light_finger_neither_through_its_limit_nor_away_from_its_mimic(tmp_path):
    limit = '<limit lower="0" upper="0.04" effort="50"/>'
    left = joint("hand", "left", limit, kind="prismatic")
    right = joint("hand", "right", limit, '<mimic joint="to_left"/>', kind="prismatic")
    hand = load(tmp_path, link("hand"), link("left", mass=0.015), link("right", mass=0.015), left, right)
    end = dl.rollout(hand, hand.initial_state(), 300, actions=torch.full((300, 1, 1), 50.0)).qpos[-1, 0]
    assert end.tolist() == pytest.approx([0.04, 0.04], abs=0.002)


def compiled(folder, *parts, **options):
    return mujoco.MjModel.from_xml_path(str(load(folder, *parts, **options).save(folder / "saved.xml")))


def test_a_bound_that_is_left_out_is_zero_and_a_negative_effort_is_no_limit(tmp_path):
    first = joint("a", "b", '<limit upper="1" effort="-1"/>', kind="revolute")
    m = compiled(tmp_path, *map(link, "abc"), first, joint("b", "c", '<limit lower="-2"/>', kind="prismatic"))
    assert (m.jnt_limited.tolist(), m.jnt_range.tolist()) == ([1, 1], [[0, 1], [-2, 0]])
    assert not m.jnt_actfrclimited.any()


def test_any_root_may_carry_a_floating_joint_and_shapes_with_no_extent_are_left_out(tmp_path, capfd):
    dot = '<visual><geometry><sphere radius="0.0"/></geometry></visual>'
    named = BOX.replace("<collision>", '<collision name="hull">')
    body = link("a", dot, named, named.replace("collision", "visual"))
    m = compiled(tmp_path, '<link name="odom"/>', body, joint("odom", "a", kind="floating"))
    assert (m.nv, m.ngeom, capfd.readouterr().err) == (6, 2, "")


def test_an_obj_file_keeps_all_its_objects(tmp_path):
    second = "v 1 0 0\nv 1.1 0 0\nv 1 0.1 0\nv 1 0 0.1\nf 5 7 6\nf 5 6 8\nf 5 8 7\nf 6 7 8\n"
    (tmp_path / "two.obj").write_text(f"o a\n{TETRAHEDRON}o b\n{second}")
    assert compiled(tmp_path, link("a", mesh("two.obj", "visual")), free_base=True).mesh_facenum.tolist() == [8]


def test_a_free_base_stands_on_the_floor(tmp_path):
    crate = load(tmp_path, link("crate", BOX), free_base=True, floor=True)
    heights = dl.rollout(crate, crate.initial_state(), 100).qpos[:, 0, 2]
    assert heights[0] == pytest.approx(0.10001)
    assert heights[-1] == pytest.approx(0.1, abs=5e-4)
    hanging = load(tmp_path, link("a"), link("b", BOX), joint("a", "b"), floor=True)
    assert hanging.body_pos[hanging.index("body", "floor"), 2] == pytest.approx(-0.10001)
    with pytest.raises(ValueError, match="<freejoint/>"):
        Articulated(hanging.save(tmp_path / "saved.xml"), free_base=True)
    with pytest.raises(ValueError, match="compiled MjModel"):
        Articulated(mujoco.MjModel.from_xml_path(str(tmp_path / "saved.xml")), floor=True)


def test_packages_are_found_around_and_beside_the_file_and_where_ros_looks(tmp_path, monkeypatch):
    for folder, name in (("src/rover-main", "rover"), ("src/wheels", "wheels"), ("far/deep/other", "lidar")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "package.xml").write_text(f"<package><name>{name}</name></package>")
        (tmp_path / folder / f"{name}.obj").write_text(TETRAHEDRON)
    meshes = [mesh(f"package://{name}/{name}.obj") for name in ("rover", "wheels", "lidar")]
    path = write(tmp_path / "src/rover-main/urdf/rover.urdf", link("a", *meshes, mesh("../rover.obj")))
    with pytest.raises(FileNotFoundError, match=r"package://lidar/lidar\.obj.*ROS_PACKAGE_PATH"):
        Articulated(path, free_base=True)
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "far"))
    assert len(Articulated(path, free_base=True).geom_pos) == 4


def test_collada_has_its_units_and_is_saved_and_a_lost_visual_is_left_out(tmp_path, caplog):
    (source := tmp_path / "source").mkdir()
    (source / "part.dae").write_text(IN_MILLIMETRES)
    shapes = mesh("part.dae"), mesh("part.dae", "visual"), mesh("lost.dae", "visual")
    robot = load(source, link("a", *shapes), free_base=True, floor=True)
    assert robot.initial_state().qpos[0, 2] == pytest.approx(0.30001)
    assert "lost.dae" in caplog.text
    shutil.rmtree(source)
    saved = mujoco.MjModel.from_xml_path(str(robot.save(tmp_path / "saved.xml")))
    assert sorted(saved.geom_group) == [0, 1, 3]


def test_bad_files_name_their_cause(tmp_path):
    (tmp_path / "junk.dae").write_text("junk")
    for part, message in (
        (link("a", mass="${mass}"), "xacro"),
        ("<link>", "not well-formed"),
        ("", "no <link>"),
        (link("a", "<collision><geometry><plane/></geometry></collision>"), "'a' collides as a <plane>"),
        (link("a", mesh("junk.dae")), r"junk\.dae cannot be read"),
    ):
        with pytest.raises(ValueError, match=message):
            load(tmp_path, part)


@pytest.mark.slow
@pytest.mark.parametrize("mass", [0.005, 0.5])
def test_a_gripper_holds_an_object_at_full_effort_without_sinking_into_it(tmp_path, mass):
    parts = [link("palm")]
    for name, side in (("left", 1), ("right", -1)):
        pad = BOX.replace("0.2 0.2 0.2", "0.02 0.01 0.02").replace("<geo", f'<origin xyz="0 {side * 0.005} 0"/><geo')
        slide = f'<axis xyz="0 {side} 0"/><limit lower="0" upper="0.04" effort="20"/>'
        parts += [link(name, pad, mass=0.1), joint("palm", name, slide, kind="prismatic")]
    spec = mujoco.MjSpec.from_file(str(Articulated(write(tmp_path / "hand.urdf", *parts)).save(tmp_path / "hand.xml")))
    cube = spec.worldbody.add_body()
    cube.add_freejoint()
    cube.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.02] * 3, mass=mass)
    hand = Articulated(spec)
    start = hand.initial_state(qpos=[0.021, 0.021, 0, 0, 0, 1, 0, 0, 0])
    left, right, *_, height = dl.rollout(hand, start, 250, actions=torch.full((250, 1, 2), -20.0)).qpos[-1, 0, :5]
    assert 0.038 < left + right < 0.04
    assert height > -0.002
