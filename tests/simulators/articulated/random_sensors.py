"""Every kind of sensor for a random model, and how far `measure` is from MuJoCo.

`python -m tests.simulators.articulated.random_sensors 0 200` judges them.
"""

import collections
import sys
from xml.etree import ElementTree

import mujoco
import numpy as np
import torch

from difflab.simulators import Articulated
from tests.simulators.articulated import oracle
from tests.simulators.articulated.later_features import FIRST_SEED
from tests.simulators.articulated.random_models import SHAPES, Maker, tag, text
from tests.simulators.articulated.rigging import add

OF_SITES = "touch accelerometer velocimeter gyro force torque magnetometer"
OF_SCALARS = "jointpos jointvel jointactuatorfrc"
OF_LIMITS = "limitpos limitvel limitfrc"
OF_FRAMES = "pos quat xaxis yaxis zaxis linvel angvel linacc angacc"
ARRAYS = """qacc xpos xquat xmat xipos ximat geom_xpos geom_xmat site_xpos site_xmat subtree_com subtree_linvel
subtree_angmom cvel cfrc_ext ten_length ten_velocity actuator_length actuator_velocity actuator_force qfrc_actuator"""
CONTACT_DATA = "found force torque dist pos normal tangent linvel angvel"


def with_sensors(seed):
    """The random model of this seed."""
    maker = Maker(seed)
    root = ElementTree.fromstring(maker.xml())
    for k, actuator in enumerate(root.find("actuator")):
        actuator.set("name", f"actuator{k}")
    for site in (site for site in root.iter("site") if site.get("name") in maker.bodies):
        site.attrib |= {"type": maker.pick(SHAPES[:-1]), "size": text(maker.between(0.03, 0.15, 3))}
    taxels = list(_add_taxels(maker, root)) if seed >= FIRST_SEED else []
    m = _compiled(root)
    for pair in root.findall("contact/pair"):  # contact sensors refuse one that is rigid
        if len({m.body_weldid[m.geom(pair.get(side)).bodyid[0]] for side in ("geom1", "geom2")}) == 1:
            root.find("contact").remove(pair)
    root.append(ElementTree.fromstring(tag("sensor", *_sensors(maker, m), *taxels)))
    return oracle.converged(_compiled(root))


def _add_taxels(maker, root):
    """Yields a tactile sensor for each body's first geom, whose taxels lie around it."""
    add(root.find("asset"), "mesh", name="skin", builtin="wedge", params=[5, 4, 170, 80, 0], scale=[0.1] * 3)
    for body in root.iter("body"):
        if body.get("name") in maker.bodies:
            yield tag("tactile", geom=body.find("geom").get("name"), mesh="skin")


def _compiled(root):
    return mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))


def _sensors(maker, m):
    def sensor(kind, **attributes):
        return tag(kind, **attributes, cutoff=maker.maybe(0.3, 0.15) if not kind.endswith(("quat", "axis")) else None)

    def frame(prefix):
        kind = maker.pick(["body", "xbody", "geom", "site"])
        return {
            f"{prefix}type": kind,
            f"{prefix}name": maker.pick(maker.geoms + ["floor"] if kind == "geom" else maker.bodies),
        }

    def side(number):
        kind = maker.pick(["geom", "body", "subtree", None, *["site"] * (number == 1)])
        name = maker.pick(maker.geoms + ["floor"] * 3 if kind == "geom" else maker.bodies)
        return {} if kind is None else {"site" if kind == "site" else f"{kind}{number}": name}

    for body in maker.bodies:
        yield from (sensor(kind, site=body) for kind in OF_SITES.split())
        yield sensor("rangefinder", site=body, data=maker.pick(["dist", "dist dir origin point normal depth", "point"]))
        yield from (sensor(f"subtree{kind}", body=body) for kind in ("com", "linvel", "angmom"))
        yield sensor("insidesite", site=body, **frame("obj"))
    for name, kind in maker.joints.items():
        kinds = {"free": "", "ball": "ballquat ballangvel"}.get(kind, OF_SCALARS).split()
        kinds += [f"joint{own}" for own in OF_LIMITS.split() if m.joint(name).limited[0]]
        yield from (sensor(own, joint=name) for own in kinds)
    for tendon in map(m.tendon, range(m.ntendon)):
        kinds = ["pos", "vel", "actuatorfrc", *OF_LIMITS.split() * int(m.tendon_limited[tendon.id])]
        yield from (sensor(f"tendon{kind}", tendon=tendon.name) for kind in kinds)
    for k in range(m.nactuator):
        yield from (sensor(f"actuator{kind}", actuator=f"actuator{k}") for kind in ("pos", "vel", "frc"))
    for kind in OF_FRAMES.split() * 2:
        yield sensor(f"frame{kind}", **frame("obj"), **(frame("ref") if "acc" not in kind and maker.maybe(1) else {}))
    for reduce in ("mindist", "maxforce", "netforce") * 2:
        offered = CONTACT_DATA.split()[: -2 if reduce == "netforce" else None]
        data = " ".join(name for name in offered if name == "found" or maker.maybe(1, 0.8))
        slots = 1 if reduce == "netforce" else maker.pick([1, 3])
        if reduce == "mindist" and oracle.CYLINDER in m.geom_type:  # two of its contacts with a plane are equally deep
            slots = 1
        yield tag("contact", **side(1), **side(2), reduce=reduce, num=slots, data=data)
    for kind in ("distance", "normal", "fromto") * 2:
        first, second = maker.two([*maker.geoms, "floor"])
        if tuple(sorted(m.geom(name).type[0] for name in (first, second))) in oracle.EXACT:
            yield tag(kind, geom1=first, geom2=second, cutoff=maker.pick([0, 0.2, 5, 5]))
    yield from (tag("contact", **side(1)), tag("e_potential"), tag("e_kinetic"), tag("clock"))


def forward(m, qpos, qvel, ctrl):
    d = mujoco.MjData(m)
    d.qpos, d.qvel, d.ctrl = qpos, qvel, ctrl
    mujoco.mj_forward(m, d)
    mujoco.mj_rnePostConstraint(m, d)
    mujoco.mj_subtreeVel(m, d)
    return d


def samples(m, seed, count=8):
    """States and controls of a run in which only `EXACT` pairs touch, as three arrays."""
    run = oracle.wander(m, seed, 200)
    steps = np.flatnonzero(run.is_exact & (np.abs(run.states[:-1]).max(1) < 1e2))[1:]
    steps = steps[np.linspace(0, len(steps) - 1, min(count, len(steps))).astype(int)]
    return run.qpos[steps], run.qvel[steps], run.ctrl[steps]


def _kind(m, sensor):
    return mujoco.mjtSensor(m.sensor_type[sensor]).name.removeprefix("mjSENS_").lower()


def _by_kind(m, errors):
    worst = collections.defaultdict(float)
    for k in range(m.nsensor):
        worst[_kind(m, k)] = np.max(
            [worst[_kind(m, k)], errors(slice(m.sensor_adr[k], m.sensor_adr[k] + m.sensor_dim[k]))]
        )
    return worst


def value_errors(m, robot, given, arrays=()):
    """The worst of each kind of sensor, and of each array."""
    seen = robot.measure(robot.initial_state(qpos=given[0], qvel=given[1]), given[2])
    expected = [forward(m, *own) for own in zip(*given, strict=True)]

    def error(name, part=slice(None)):
        wanted = np.stack([getattr(d, name) for d in expected]).reshape(len(expected), -1)[:, part]
        found = getattr(seen, name).flatten(1).cpu().numpy()[:, part]
        return oracle.distance(found, wanted).max() if wanted.size else 0.0

    return {**_by_kind(m, lambda part: error("sensordata", part)), **{name: error(name) for name in arrays}}


def gradient_errors(m, robot, given):
    """Of each kind of sensor, along one random direction, at the best step for MuJoCo's differences."""
    draw = np.random.default_rng(0)
    directions = [draw.normal(size=own.shape) for own in given]

    def readings(by):
        pushed = (own + by * direction for own, direction in zip(given, directions, strict=True))
        return np.stack([forward(m, *own).sensordata for own in zip(*pushed, strict=True)])

    leaves = [torch.tensor(own, requires_grad=True) for own in given]
    data = robot.measure(robot.initial_state(qpos=leaves[0], qvel=leaves[1]), leaves[2]).sensordata.cpu()
    weights, kinds = draw.normal(size=m.nsensordata), np.repeat([_kind(m, k) for k in range(m.nsensor)], m.sensor_dim)
    differences = [(readings(size) - readings(-size)) / (2 * size) for size in (1e-5, 1e-6, 1e-7, 1e-8)]
    errors = {}
    for kind in np.unique(kinds).tolist():
        own = weights * (kinds == kind)
        gradients = torch.autograd.grad(
            (data @ torch.tensor(own)).sum(), leaves, retain_graph=True, materialize_grads=True
        )
        found = sum((g.numpy() * direction).sum(1) for g, direction in zip(gradients, directions, strict=True))
        errors[kind] = np.min([abs(found - d @ own) / np.maximum(abs(d @ own), 1) for d in differences], 0).max()
    return errors


def judge(seed, arrays=()):
    """The errors of values and of gradients, by name. None if the model has no state to compare."""
    m = with_sensors(seed)
    robot, given = Articulated(m, dtype=torch.float64), samples(m, seed)
    if not len(given[0]):
        return None
    return value_errors(m, robot, given, arrays), {} if m.opt.noslip_iterations else gradient_errors(m, robot, given)


TOLERANCES = oracle.TOLERANCES[0], oracle.TOLERANCES[2]

if __name__ == "__main__":
    worst = [], []
    for seed in range(*map(int, sys.argv[1:])):
        for errors, tolerance, kept in zip(judge(seed, ARRAYS.split()) or (), TOLERANCES, worst, strict=False):
            kept += [max(errors.values())] if errors else []
            if wrong := {name: f"{error:.0e}" for name, error in errors.items() if not error < tolerance}:
                print(f"seed {seed}, beyond {tolerance}: {wrong}", flush=True)
    for what, errors in zip(("values", "gradients"), worst, strict=True):
        print(f"{what}: {len(errors)} models, median {np.median(errors):.1e}, worst {max(errors):.1e}")
