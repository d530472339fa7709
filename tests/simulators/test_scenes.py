import re

import pytest
import torch

from difflab.simulators import Electric, MassSpring, RigidBodies
from tests.helpers import close

SPRINGS = """format = 1
simulator = "mass-spring"
stiffness = 500.0
points = [[0.0, 0.0], [1.0, 0.0]]  # é
springs = [[0, 1]]
"""
BODIES = """format = 1
simulator = "rigid-bodies"

[[body]]
name = "arm"
position = [1, 2]
size = [0.4, 0.1]
angle = 1.5707963267948966

[[joint]]
bodies = ["arm", "world"]
at = [1, 2.2]
"""


@pytest.fixture
def written(tmp_path):
    def written(content):
        path = tmp_path / "my robot é.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return written


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in (MassSpring, RigidBodies, Electric) for name in kind.scenes()]
)
def test_every_built_in_scene_has_actions_and_takes_changes(kind, name):
    sim = kind.from_scene(name, damping=0.25, dtype=torch.float64)
    assert sim.action_size > 0
    assert (sim.damping, sim.observe(sim.initial_state()).dtype) == (0.25, torch.float64)


@pytest.mark.parametrize(
    "saved",
    [
        SPRINGS.encode("utf-8-sig"),
        SPRINGS.replace("\n", "\r\n"),
        SPRINGS.replace(" ", "\t"),
        SPRINGS.replace(".0", "").strip(),
    ],
)
def test_ordinary_ways_to_save_give_the_same_scene(written, saved):
    clean = MassSpring.from_scene(written(SPRINGS)).state_dict()
    torch.testing.assert_close(MassSpring.from_scene(written(saved)).state_dict(), clean, rtol=0, atol=0)


def test_a_pin_is_placed_in_each_bodys_own_coordinates(written):
    close(RigidBodies.from_scene(written(BODIES)).joint_anchors, [[[0.2, 0], [1, 2.2]]], 1e-6)


@pytest.mark.parametrize(
    ("scene", "old", "new", "message"),
    [
        (SPRINGS, "stiffness", "stifness", "unknown key 'stifness'. The nearest are: stiffness"),
        (SPRINGS, "500.0", '"500"', "'stiffness' is '500'. Input should be a valid number"),
        (SPRINGS, "500.0", "-1", "'stiffness' is -1. Input should be greater than or equal to 0"),
        (SPRINGS, "500.0", "nan", "'stiffness' is nan. Input should be a finite"),
        (SPRINGS, "500.0", "5,5", "not valid TOML.* line 3"),
        (SPRINGS, "500.0", "1e9", "unstable.* Use substeps="),
        (SPRINGS, "[1.0, 0.0]", "[1, 0, 0]", r"'points\[1\]'.* all points two numbers, or all three"),
        (SPRINGS, "[0, 1]", "[1, 2]", r"springs\[0\] is \[1, 2\]"),
        (SPRINGS, "format = 1", "format = 2", "has format 2.* Upgrade difflab"),
        (SPRINGS, "format = 1", "", "expected format = 1"),
        (SPRINGS, "mass-spring", "electric", "'simulator' is 'electric'"),
        (BODIES, "angle", "angel", r"unknown key 'body\[0\].angel'. The nearest are: angle"),
        (BODIES, "position = [1, 2]", "", r"the key 'body\[0\].position' is missing"),
        (BODIES, "angle", "radius", "either 'size', for a box, or 'radius'"),
        (BODIES, '"world"', '"ram"', r"'joint\[0\].bodies' names 'ram'. The nearest bodies are: 'arm'"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cure(written, scene, old, new, message):
    path = written(scene.replace(old, new))
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{message}"):
        (MassSpring if scene is SPRINGS else RigidBodies).from_scene(path)


def test_other_encodings_huge_files_and_unknown_names_are_refused(written):
    with pytest.raises(ValueError, match="Save it with the encoding UTF-8"):
        MassSpring.from_scene(written(SPRINGS.encode("utf-16")))
    with pytest.raises(ValueError, match="larger than 8 MB"):
        MassSpring.from_scene(written(SPRINGS + "#" * 2**23))
    with pytest.raises(FileNotFoundError, match="or one of: crawler, quadruped, walker, wheel"):
        MassSpring.from_scene("wallker")
