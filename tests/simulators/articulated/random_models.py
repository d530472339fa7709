"""Seeded robots that between them use every feature of MuJoCo that `Articulated` has."""

from xml.etree import ElementTree

import mujoco
import numpy as np

from tests.simulators.articulated.later_features import add_terrain, features_of
from tests.simulators.articulated.rigging import Rigger

SHAPES = ("sphere", "capsule", "box", "cylinder", "ellipsoid", "mesh")
_MASKS = {"sphere": (3, 3), "capsule": (1, 1), "box": (2, 0), "cylinder": (2, 0), "ellipsoid": (4, 0)}
_JOINTS = (["hinge"], ["hinge"], ["slide"], ["ball"], ["hinge", "hinge"], ["slide", "hinge"], ["slide", "ball"], [])


def text(values):
    return " ".join(map(repr, np.ravel(values).tolist()))


def tag(_name, *children, **attributes):
    given = {k: v if isinstance(v, str) else text(v) for k, v in attributes.items() if v is not None}
    return f"<{_name} {' '.join(f'{k}={v!r}' for k, v in given.items())}>{''.join(children)}</{_name}>"


class Maker:
    def __init__(self, seed):
        self.draw = np.random.default_rng(seed)
        self.bodies, self.geoms, self.joints = [], [], {}
        self.is_rigged = seed % 3 == 1
        # In three of four, only shapes collide whose contacts MuJoCo finds exactly.
        self.shapes, self.masks = (
            (SHAPES[:2], SHAPES[:-1], SHAPES[:2], SHAPES)[seed % 4],
            _MASKS if seed % 4 == 1 else {},
        )
        self.features = features_of(seed)
        if add_terrain in self.features:  # MuJoCo gives any other shape too few contacts there
            self.shapes = SHAPES[:1]
        self.dimensions = self.pick([[3], [1, 3], [1, 3, 4, 6]])

    def pick(self, options):
        return options[self.draw.integers(len(options))]

    def maybe(self, value, chance=0.4):
        return value if self.draw.random() < chance else None

    def between(self, low, high, *shape):
        return self.draw.uniform(low, high, shape or None)

    def softness(self, suffix=""):
        solref = self.pick([self.between([0.003, 0.6], [0.04, 1.4]), -self.between([300, 20], [3000, 90]), None])
        solimp = self.maybe(self.between([0.3, 0.9, 0.002, 0.2, 1], [0.9, 0.99, 0.1, 0.8, 4]), 0.6)
        return {f"solref{suffix}": solref, f"solimp{suffix}": solimp}

    def surface(self):
        return {
            "condim": self.pick(self.dimensions),
            "friction": self.between([0.2, 0.005, 0.002], [1.2, 0.05, 0.02]),
            "margin": self.maybe(self.between(0, 0.01)),
            "gap": 0.02,
            "priority": self.maybe(1, 0.2),
            **self.softness(),
        }

    def geom(self):
        shape = self.pick(self.shapes)
        self.geoms.append(name := f"geom{len(self.geoms)}")
        size = {"mesh": "stone"} if shape == "mesh" else {"size": self.between(0.04, 0.12, 3)}
        masks = {"contype": self.maybe(2, 0.15), "conaffinity": self.maybe(2, 0.15)}
        masks |= dict(zip(masks, self.masks.get(shape, ()), strict=False))
        place = {"pos": self.between(-0.05, 0.05, 3), "quat": self.draw.normal(size=4)}
        return tag("geom", name=name, type=shape, **size, **place, **masks, **self.surface())

    def joint(self, kind):
        self.joints[name := f"joint{len(self.joints)}"] = kind
        is_scalar, reach = kind in ("hinge", "slide"), 0.1 if kind == "slide" else 0.5
        bounds = [-reach * self.between(0.2, 1) * is_scalar, reach * self.between(0.2, 1)]
        own = {
            "pos": self.between(-0.1, 0.1, 3),
            "range": self.maybe(bounds, 0.6),
            "margin": self.maybe(0.02),
            **self.softness("limit"),
        }
        scalar = {
            "axis": self.draw.normal(size=3),
            "ref": self.maybe(0.01),
            "springref": self.maybe(0.1),
            "actuatorfrcrange": self.maybe([-1.0, 1.5], 0.2),
        }
        return tag(
            "joint",
            name=name,
            type=kind,
            armature=self.maybe(self.between(0, 0.02), 0.7 if kind == "free" else 1),
            damping=self.maybe(self.between(0, 1)),
            stiffness=self.maybe(self.between(0, 5)),
            frictionloss=self.maybe(self.between(0, 0.5), 0.25),
            **self.softness("friction"),
            **(own if kind != "free" else {}),
            **(scalar if is_scalar else {}),
        )

    def body(self, depth, place):
        self.bodies.append(name := f"body{len(self.bodies)}")
        kinds = self.pick(_JOINTS) if depth else self.pick([["free"], ["free"], ["slide", "slide", "hinge"], ["ball"]])
        parts = [*map(self.joint, kinds), *(self.geom() for _ in range(self.pick([1, 1, 2])))]
        parts.append(tag("site", name=name, pos=self.between(-0.03, 0.03, 3), quat=self.draw.normal(size=4)))
        for _ in range(self.pick([[0, 1, 2, 2], [0, 1, 1], [0, 1], [0]][depth])):
            step = self.draw.normal(size=3) * [1, 1, 0.3]
            parts.append(self.body(depth + 1, 0.22 * step / np.linalg.norm(step)))
        return tag("body", *parts, name=name, pos=place, quat=[1, *self.between(-0.3, 0.3, 3)])

    def two(self, names):
        return [names[k] for k in self.draw.permutation(len(names))[:2]]

    def tendon(self, name, scalars):
        parts = (tag("joint", joint=joint, coef=self.between(-1, 1)) for joint in self.two(scalars))
        return tag(
            "fixed",
            *parts,
            name=name,
            range=self.maybe([-0.05, 0.08]),
            margin=self.maybe(0.01),
            stiffness=self.maybe(self.between(0, 10)),
            springlength=self.maybe([-0.02, 0.03]),
            damping=self.maybe(self.between(0, 0.5)),
            frictionloss=self.maybe(0.2),
            **self.softness("limit"),
            **self.softness("friction"),
        )

    def actuator(self, scalars, tendons):
        kind = self.pick(["motor", "position", "velocity", "general"] if scalars else ["motor"])
        on_joint = {"joint": self.pick(list(self.joints) if kind == "motor" else scalars)}
        own = {
            "position": {"kp": self.between(1, 10), "kv": self.maybe(0.3)},
            "velocity": {"kv": self.between(0.1, 0.5)},
            "general": {
                **{"gaintype": "affine", "gainprm": self.between([1, -1, -0.1], [2, 1, 0.1])},
                **{"biastype": "affine", "biasprm": self.between([-1, -3, -0.4], [1, 0, -0.1])},
            },
        }
        return tag(
            kind,
            **({"tendon": self.pick(tendons)} if tendons and self.maybe(1) else on_joint),
            **own.get(kind, {}),
            gear=self.between(0.5, 1.5, 6),
            ctrlrange=self.maybe([-0.8, 0.6]),
            forcerange=self.maybe([-0.7, 0.9]),
        )

    def equality(self, scalars):
        kind = self.pick(["connect", "weld", "joint"] if scalars else ["connect", "weld"])
        if kind == "joint":
            own = dict(zip(("joint1", "joint2"), self.two(scalars)[: self.pick([1, 2, 2])], strict=False))
            own["polycoef"] = self.between(-1, 1, 5) * [0.02, 1, 1, 1, 1]
        elif len(self.bodies) > 1 and self.maybe(1, 0.25):
            own = dict(zip(("site1", "site2"), self.two(self.bodies), strict=True))
        else:
            own = dict(zip(("body1", "body2"), self.two(self.bodies)[: self.pick([1, 2, 2])], strict=False))
            own["anchor"] = self.between(-0.1, 0.1, 3)
            own |= {"relpose": self.maybe([0.1, 0, 0.1, 1, 0.1, 0.2, 0], 0.25)} if kind == "weld" else {}
        own |= {"torquescale": self.maybe(self.between(0, 2))} if kind == "weld" else {}
        return tag(kind, **own, **self.softness(), active=self.maybe("false", 0.1))

    def contact(self):
        pair = tag(
            "pair",
            **dict(
                zip(
                    ("geom1", "geom2"),
                    self.pick([self.two(self.geoms), ("floor", self.pick(self.geoms))]) * 2,
                    strict=False,
                )
            ),
            condim=self.pick(self.dimensions),
            friction=self.between([0.2, 0.2, 0.005, 0.002, 0.002], [1.2, 1.2, 0.05, 0.02, 0.02]),
            solreffriction=self.maybe([0.05, 1]),
            margin=0.004,
            gap=0.02,
            **self.softness(),
        )
        exclude = tag("exclude", **dict(zip(("body1", "body2"), self.two(self.bodies) * 2, strict=False)))
        return tag("contact", *(part for part in (pair, exclude) if len(self.bodies) > 1 and self.maybe(1)))

    def option(self):
        flags = "eulerdamp refsafe filterparent clampctrl spring damper limit frictionloss equality actuation gravity"
        fluid = {"density": self.between(0, 300), "viscosity": self.between(0, 0.5), "wind": self.between(-1, 1, 3)}
        return tag(
            "option",
            tag("flag", **{flag: self.maybe("disable", 0.04) for flag in flags.split()}),
            timestep=self.pick([0.002, 0.004]),
            integrator=self.pick(["Euler", "implicitfast", "RK4"]),
            cone=self.pick(["pyramidal", "elliptic"]),
            impratio=self.maybe(self.between(1, 10)),
            solmix=self.maybe("series", 0.25),
            fricmix=self.pick([None, None, "geometric", "min"]),
            **(self.maybe(fluid, 0.3) or {}),
        )

    def xml(self):
        root = ElementTree.fromstring(Rigger(self, self.bare_xml()).xml() if self.is_rigged else self.bare_xml())
        for add_feature in self.features:
            add_feature(self, root)
        return ElementTree.tostring(root, "unicode")

    def bare_xml(self):
        trees = [self.body(0, [0.2 * k, 0.1 * k, 0.12 + 0.1 * k]) for k in range(self.pick([1, 2, 3]))]
        floor = tag(
            "geom",
            name="floor",
            conaffinity=7,
            type="plane",
            size=[2, 2, 1],
            euler=self.maybe([0.1, -0.05, 1]),
            **self.surface(),
        )
        scalars = [name for name, kind in self.joints.items() if kind in ("hinge", "slide")]
        tendons = [f"tendon{k}" for k in range(self.pick([0, 1, 2]) if scalars else 0)]
        return tag(
            "mujoco",
            tag("compiler", angle="radian"),
            self.option(),
            tag("asset", tag("mesh", name="stone", vertex=self.between(-0.1, 0.1, 14, 3))),
            tag("worldbody", floor, *trees),
            tag("tendon", *(self.tendon(name, scalars) for name in tendons)),
            tag("actuator", *(self.actuator(scalars, tendons) for _ in range(self.pick([0, 2, 4])))),
            tag("equality", *(self.equality(scalars) for _ in range(self.pick([0, 0, 1, 2])))),
            self.contact(),
        )


def random_model(seed):
    return mujoco.MjModel.from_xml_string(Maker(seed).xml())
