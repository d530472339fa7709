"""Adds to a random robot a height field, noslip, or the armature and damping of actuators and tendons."""

import numpy as np

from tests.simulators.articulated.rigging import add, changed

FIRST_SEED = 280  # of the models that have these


def add_terrain(maker, root):
    """It takes the floor's place. Its cells are wide, since MuJoCo gives a solid a contact with each one nearby."""
    heights = np.r_[0, maker.between(0.3, 0.7, 14), 1]
    add(root.find("asset"), "hfield", name="hills", nrow=4, ncol=4, size=[3, 3, 0.4, 0.5], elevation=heights)
    changed(root.find("worldbody/geom[@name='floor']"), type="hfield", hfield="hills", pos=[0.5, -0.4, -0.25])


def add_noslip(maker, root):
    changed(root.find("option"), noslip_iterations=maker.pick([1, 3, 10]), noslip_tolerance=0)


def add_rotors(maker, root):
    fixed = root.findall("tendon/fixed")
    for tendon in fixed:
        changed(tendon, armature=maker.maybe(maker.between(0, 0.02), 0.7))
    for actuator in root.find("actuator"):
        if "joint" in actuator.attrib or "tendon" in actuator.attrib:
            changed(actuator, damping=maker.maybe(maker.between(0, 0.3), 0.7))
        if "joint" in actuator.attrib or actuator.get("tendon") in [tendon.get("name") for tendon in fixed]:
            changed(actuator, armature=maker.maybe(maker.between(0, 0.02), 0.7))


def features_of(seed):
    """The functions that add them."""
    if seed < FIRST_SEED:
        return []
    return [add_rotors, *{0: [add_terrain], 2: [add_noslip]}.get(seed % 4, [])]
