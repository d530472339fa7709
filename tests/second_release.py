"""What `data/second-release.pt.gz` holds: `stored()`, as the second release ran it.

The pickles name this module's stages and classes, so those keep their names.
"""

import pickle

import numpy as np
import taichi as ti
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP, Actor, ActorCritic, Periodic, Steer, Trainer, Walk
from difflab.simulators import (
    MPM,
    Articulated,
    Billiards,
    Box,
    Capsule,
    Electric,
    Fluid,
    MassSpring,
    RigidBodies,
    Smoke,
    Sphere,
    Tool,
    Water,
)
from difflab.vision import ParticleRenderer, VolumeRenderer, WaterRenderer
from difflab.vision.morphology import Morphology, grey_erosion

N = 4
USED = "decay", "hoarding crowd", "hoarding water", "smoke", "water", "robot"  # before they are pickled
LEG = """<mujoco><worldbody><geom type="plane" size="1 1 0.1"/><body pos="0 0 0.2"><joint type="slide" axis="0 0 1"/>
<joint name="hip" axis="0 1 0" range="-90 90" damping="0.5"/>
<geom type="capsule" fromto="0 0 0 0.1 0 -0.18" size="0.03"/>
</body></worldbody><actuator><motor joint="hip" gear="2"/></actuator></mujoco>"""


@dl.stage
def repel(now, next, p, k):
    i, j = now.pairs[k]
    now.force[i] += now.x[i] - now.x[j]
    now.force[j] -= now.x[i] - now.x[j]


@dl.stage
def drift(now, next, p, i):
    next.value[i] = now.value[i] + p.dt * (p.gain * now.rate[i] + p.action[:]) * p.shares[1]


@dl.stage
def balance(now, next, p, i):
    now.imbalance[i] = (1 + p.cooling) * now.after[i] - now.heat[i]


@dl.bookkeeping
def relax(now, next, p):
    change = 0.0
    for i in range(N):
        change += abs(now.b[i] - (1 + p.cooling) * now.guess[i])
        now.guess[i] = now.b[i] - p.cooling * now.guess[i]
    now.is_solved = int(change < 1e-14)


@dl.stage
def keep(now, next, p, i):
    next.heat[i] = now.after[i]


@dl.bookkeeping
def list_hot(now, next, p):
    now.is_wild = int(now.heat[0] > 100)
    for i in range(N):
        if now.heat[i] > p.threshold:
            if now.hot_count < now.hot.shape[0]:
                now.hot[now.hot_count] = i
            now.hot_count += 1


@dl.stage
def cool(now, next, p, k):
    next.heat[now.hot[k]] -= p.dt * now.heat[now.hot[k]]


@dl.stage
def sense(now, next, p, i):
    now.observation[p.offset] += now.x[i, 0] * now.heat[i]


def crowd(kind=dl.Simulator):
    """Every block, a capacity, bound stages, options, an alarm and an observation."""

    def jacobi(b, guess):
        return dl.Repeat([relax.bind(b=b, guess=guess)], until="is_solved", most=100)

    near, hot, clock = dl.Neighbours("x", radius=0.4), dl.capacity("hot_count", expected=1), dl.Clock(7, 1)
    solve = dl.Solve(
        "after",
        "imbalance",
        find=jacobi("heat", "after"),
        stages=balance.over(N),
        tolerance=None,
        substitute=jacobi("right_side", "solution"),
    )
    seen = dl.Step([clock.stage(), sense.over(N).bind(offset=2)], scratch={"observation": 3})
    moving = [near, repel.over(near.size), drift.over(N).bind(value="x", rate="force", gain=2, shares=(0.0, 0.5))]
    return kind(
        state={"x": torch.rand(N, 2), "heat": torch.linspace(0, 1, N)},
        scratch={"force": (N, 2), "after": N, "imbalance": N, "hot": dl.integers(hot), "is_wild": dl.integers()},
        parameters={"cooling": nn.Parameter(torch.tensor(0.1))},
        options={"threshold": 0.2},
        alarms={"is_wild": "It is too hot."},
        stages=[dl.Step(moving, observation=seen), solve, keep.over(N), list_hot, cool.over(hot)],
        action_size=2,
        dt=0.1,
        substeps=2,
    )


@dl.stage
def decay(now, next, p, i):
    next.x[i] = p.retained * now.x[i] + p.dt * p.action[0]


class Decay(dl.Simulator):
    def __init__(self):
        super().__init__(state={"x": [1.0, 2.0]}, parameters={"rate": 0.3, "body_mass": 2.0}, stages=())

    @dl.hook
    def build(self, shapes):
        return dl.Step([decay.over(shapes["x"][0])], action_size=1)

    @dl.hook
    def declare(self, shapes):
        return {"rate": dl.Allowed(least=0)}

    @dl.hook(cache=True)
    def derive(self, values, shapes):
        return {"retained": torch.exp(-values["rate"] / values["body_mass"])}


class Hoarding(dl.Simulator):
    """It pickles all its attributes, and so whatever the engine has cached among them."""

    def __getstate__(self):
        return dict(vars(self))


class HoardingWater(Hoarding, Water):
    pass


@dl.op(outputs={"y": "x"})
def square(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = x[i] * x[i]


def simulators(folder):
    (folder / "leg.xml").write_text(LEG)
    jelly = Box((0.3, 0.15), (0.42, 0.27)).fill(1 / 32)
    paddle, rock = Tool(Capsule((0.27, 0.1), (0.27, 0.3), 0.02)), Sphere((0.5, 0.1), 0.05)
    solid = torch.zeros(8, 8).index_put((torch.tensor([3, 4]), torch.tensor([3, 3])), torch.tensor(0.6))
    return {
        "crowd": crowd(),
        "decay": Decay(),
        "hoarding crowd": crowd(Hoarding),
        "hoarding water": HoardingWater(8, damping=nn.Parameter(torch.tensor(0.1))),
        "springs": MassSpring([[0, 0], [1, 0]], [[0, 1]], gravity=[0, nn.Parameter(torch.tensor(-1.0))], ground=-0.1),
        "bodies": RigidBodies([[0, 0], [0.3, 0]], springs=[[0, 1]], inertia=0.1),
        "balls": Billiards(balls=2, radius=[0.1, 0.2], gravity=[0, -1]),
        "electric": Electric([[1, 0], [0, 1]]),
        "mpm": MPM(jelly, grid=16, muscle=1, obstacles=[rock], tools=[paddle], dt=0.001),
        "smoke": Smoke(8, pressure_iterations=3, fans=1, source=0.1, buoyancy=0.1, boundary="walled"),
        "fluid": Fluid(8, viscosity=0.05, fans=1, solid=solid, boundary={"left": "open"}),
        "water": Water(8, paddles=2, damping=0.01, gauges=2),
        "robot": Articulated(folder / "leg.xml"),
    }


def run(sim, policy, start):
    """The end of a rollout, and the gradients of what it learns."""
    path = dl.rollout(sim, start, 6, policy=policy, every=3)
    fields = {name: field for name, field in vars(path[-1]).items() if name != "clock" and field.is_floating_point()}
    weights = [*sim.parameters(), *([] if policy is None else policy.parameters())]
    total = sum(field.sum() for field in fields.values())
    gradients = torch.autograd.grad(total, weights) if weights else ()
    return {name: field.detach() for name, field in fields.items()}, gradients


def draw(renderer, scene):
    return renderer(scene).detach()


def train(trainer):
    return torch.tensor(trainer.train(2, progress=False))


def play(env):
    return torch.tensor(env.step(np.full(env.action_space.shape, 0.3, np.float32))[0])


def read(path):
    return path.steps, path.actions, path.x, path.extras, dl.age(path), path[-1].clock


def cases(folder):
    """For each name: a function, and its arguments."""
    from difflab.controllers import gym

    found, sims = {}, {name: sim.double() for name, sim in simulators(folder).items()}
    for name, sim in sims.items():
        policy = MLP(sim.observation_size, sim.action_size, hidden=2).double() if sim.action_size else None
        policy = Periodic(sim.action_size, period=5).double() if name in ("smoke", "fluid") else policy
        found[name] = run, (sim, policy, sim.initial_state())
    for name in USED:
        run(*found[name][1])
    springs = sims["springs"]
    actor = Actor(springs.observation_size, 1, hidden=3).double()
    actor.normaliser.update(torch.randn(5, springs.observation_size))
    with torch.no_grad():
        path = dl.rollout(springs, springs.initial_state(2), 3, policy=actor)
        restarted = dl.restart(path[-1], torch.tensor([True, False]), springs.initial_state())
        found["restarted"] = run, (springs, actor, restarted)
        found["trajectory"] = read, (dl.rollout(springs, restarted, 2),)
    found["water renderer"] = draw, (WaterRenderer(torch.rand(3, 6, 6)), torch.rand(1, 6, 6))
    found["particle renderer"] = draw, (ParticleRenderer.of(springs, 8), springs.initial_state())
    found["volume renderer"] = draw, (VolumeRenderer(4), torch.rand(1, 3, 3, 3))
    found["morphology"] = draw, (Morphology(grey_erosion, 3), torch.rand(1, 1, 5, 5))
    found["op"] = draw, (square, torch.rand(3))
    for name in ("water renderer", "particle renderer", "op"):
        draw(*found[name][1])
    trainer = Trainer(
        springs, MLP(springs.observation_size + 1, 1, hidden=2).double(), Steer(4, speed=1.0, interval=2), batch=2
    )
    critic = ActorCritic(springs, actor, Walk(8), batch=2, horizon=4, noise=0, critic_hidden=(4,), replay=16)
    for name, one in (("trainer", trainer), ("actor-critic", critic)):
        one.train(1, progress=False)
        found[name] = train, (one,)
    for name, env in (("env", gym.Env(springs, Walk(8))), ("vector env", gym.VectorEnv(springs, Walk(8), 2))):
        env.reset(seed=0)
        found[name] = play, (env,)
    return found


def stored(folder):
    """Each case as a pickle, with its result; and the modules again, for `torch.save` to store by itself."""
    torch.manual_seed(0)
    found = cases(folder)
    pickles = {name: pickle.dumps(case) for name, case in found.items()}
    results = {name: function(*given) for name, (function, given) in ((n, pickle.loads(p)) for n, p in pickles.items())}
    return {"pickles": pickles, "results": results, "saved": {n: c for n, c in found.items() if c[0] in (run, draw)}}
