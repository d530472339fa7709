"""Adds to a random robot what drives it from outside: mocap bodies, spatial tendons, and every kind of actuator."""

from xml.etree import ElementTree

import mujoco
import numpy as np


def add(parent, _tag, **attributes):
    return changed(ElementTree.SubElement(parent, _tag), **attributes)


def changed(element, **attributes):
    for name, value in attributes.items():
        if value is not None:
            element.set(name, value if isinstance(value, str) else " ".join(map(repr, np.ravel(value).tolist())))
    return element


class Rigger:
    """`maker` gives its random numbers."""

    def __init__(self, maker, xml):
        self.pick, self.maybe, self.between, self.two = maker.pick, maker.maybe, maker.between, maker.two
        self.maker, self.root = maker, ElementTree.fromstring(xml)
        self.world, self.actuators = self.root.find("worldbody"), self.root.find("actuator")
        self.bodies, self.count = list(self.world.iter("body")), 0

    def name(self):
        self.count += 1
        return f"part{self.count}"

    def place(self, reach):
        return {"name": self.name(), "pos": self.between(-reach, reach, 3), "quat": self.maker.draw.normal(size=4)}

    def site(self, reach=0.2):
        return add(self.pick([self.world, *self.bodies * 2]), "site", **self.place(reach)).get("name")

    def mocap(self):
        body = add(self.world, "body", mocap="true", **self.place(0.15))
        add(body, "geom", type="sphere", size=0.04, solref=[0.05, 1])
        if self.maybe(1, 0.6):
            other = self.pick(self.bodies).get("name")
            add(self.root.find("equality"), "weld", body1=body.get("name"), body2=other, solref=[0.2, 1])
        return body

    def obstacle(self, tendon):
        """With no side site, one outside, or one inside."""
        body, place, radius = self.pick([self.world, *self.bodies]), self.place(0.05), self.between(0.03, 0.1)
        shape = {"type": self.pick(["sphere", "cylinder"]), "size": [radius, 0.1]}
        add(body, "geom", **place, **shape, contype=0, conaffinity=0, mass=0)
        side, away = self.pick([None, 0.5, 1.5, 1.5]), self.maker.draw.normal(size=3)
        if side:
            pos = place["pos"] + side * radius * away / np.linalg.norm(away)
            side = add(body, "site", name=self.name(), pos=pos).get("name")
        add(tendon, "geom", geom=place["name"], sidesite=side)

    def tendon(self):
        tendon = add(self.root.find("tendon"), "spatial", name=self.name())
        for branch in range(self.pick([1, 1, 2])):
            if branch:
                add(tendon, "pulley", divisor=self.between(1, 3))
            add(tendon, "site", site=self.site())
            for _ in range(self.pick([1, 2])):
                if self.maybe(1, 0.7):
                    self.obstacle(tendon)
                add(tendon, "site", site=self.site())
        return tendon

    def strain(self, tendon, length):
        changed(
            tendon,
            range=self.maybe([length - 0.02, length + 0.01], 0.3),
            stiffness=self.maybe(self.between(1, 30), 0.6),
            springlength=self.pick([None, [0, 0.9 * length], [0.9 * length, length]]),
            damping=self.maybe(self.between(0, 1), 0.6),
            frictionloss=self.maybe(0.2, 0.3),
            **self.maker.softness("limit"),
        )

    def actuator(self, tendons):
        joints = [name for name, kind in self.maker.joints.items() if kind != "free"] or list(self.maker.joints)
        kind = self.pick(["joint", "tendon", "tendon", "site", "refsite", "turn", "crank", "body"])
        target = {
            "joint": lambda: {"joint": self.pick(joints)},
            "tendon": lambda: {"tendon": self.pick(tendons)},
            "site": lambda: {"site": self.site()},
            "refsite": lambda: {"site": self.site(), "refsite": self.site()},
            "turn": lambda: {"site": self.site(), "refsite": self.site()},
            "crank": lambda: {"cranksite": self.site(), "slidersite": self.site(), "cranklength": self.between(1, 2)},
            "body": lambda: {"body": self.pick(self.bodies).get("name")},
        }[kind]()
        gear = self.between(0.5, 1.5, 6) * np.repeat([kind != "turn", 0.2], 3)
        return add(self.actuators, "general", name=self.name(), gear=gear, **target)

    def drive(self, actuator, length, can_move):
        kind = self.pick(
            ["motor", "servo", "affine", "muscle", "muscle"] if "body" not in actuator.attrib else ["motor"]
        )
        dynamics = self.pick(["none", "integrator", "filter", "filterexact", "muscle"])
        muscle = [0.75, 1.05, self.pick([-1, 3] if can_move else [3]), 10, 0.5, 1.6, 1.5, 1.3, 1.2]
        force = {
            "motor": {"gainprm": self.between(1, 5)},
            "servo": {"gainprm": 2, "biastype": "affine", "biasprm": [0, -2, -0.1]},
            "affine": {"gaintype": "affine", "gainprm": [1, 0.3, -0.05], "biastype": "affine", "biasprm": [0, 0, -0.2]},
            "muscle": {"gaintype": "muscle", "gainprm": muscle, "biastype": "muscle", "biasprm": muscle},
        }[kind]
        changed(
            actuator,
            **force,
            lengthrange=length + self.between(-0.5, 0.1) + np.array([-0.2, 0.2]),
            dyntype=dynamics,
            dynprm=[self.between(0.02, 0.05), 0.04, self.pick([0, 0.5])],
            ctrlrange=self.maybe([-0.8, 0.6]),
            forcerange=self.maybe([-2, 0.9], 0.2),
            group=self.maybe(1, 0.1),
        )
        if dynamics != "none":
            changed(actuator, actrange=self.maybe([-0.1, 0.4]), actearly=self.maybe("true"))
        if self.maybe(1, 0.25):
            interpolation = self.pick(["zoh", "linear", "cubic"])
            changed(actuator, nsample=self.pick([1, 4, 7]), delay=self.between(0.001, 0.015), interp=interpolation)

    def pid(self, tendons):
        signature = self.pick(["pos", "pos vel", "pos vel ff"])
        terms = {"ki": self.maybe(2), "imax": self.maybe(0.01), "slewmax": self.maybe(5)}
        add(self.actuators, "pid", tendon=self.pick(tendons), input=signature, kp=2, kv=0.1, **terms)

    def xml(self):
        for body in self.bodies:
            changed(body, gravcomp=self.maybe(self.between(0, 1.2), 0.3))
        for joint in self.world.iter("joint"):
            changed(joint, actuatorgravcomp=self.maybe("true"))
        changed(self.root.find("option"), actuatorgroupdisable=1)
        self.bodies += [self.mocap() for _ in range(self.pick([0, 1, 2]))]
        spatial = [self.tendon() for _ in range(self.pick([1, 2, 3]))]
        tendons = [tendon.get("name") for tendon in self.root.find("tendon")]
        actuators = [self.actuator(tendons) for _ in range(self.pick([2, 4, 6]))]
        m = mujoco.MjModel.from_xml_string(ElementTree.tostring(self.root, "unicode"))
        # MuJoCo divides by how readily a tendon or a muscle yields in qpos0.
        yielding = [name for name in tendons if m.tendon(name)._invweight0[0] > 1e-6]
        if yielding and self.maybe(1):
            own = dict(zip(("tendon1", "tendon2"), self.two(yielding)[: self.pick([1, 2, 2])], strict=False))
            quartic = self.between(-1, 1, 5) * [0.02, 1, 1, 1, 1]
            add(self.root.find("equality"), "tendon", **own, polycoef=quartic, solref=[0.05, 1])
        for tendon in spatial:
            if tendon.get("name") in yielding:
                self.strain(tendon, m.tendon(tendon.get("name"))._length0[0])
        for actuator in actuators:
            compiled = m.actuator(actuator.get("name"))
            self.drive(actuator, compiled.length0[0], compiled.acc0[0] > 0.5)
        if self.maybe(1, 0.3):
            self.pid(tendons)
        return ElementTree.tostring(self.root, "unicode")
