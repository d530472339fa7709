"""Episodes that start again within a launch are those of a policy that is called at every step."""

import copy

import pytest
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP, Steer, Task, Trainer
from difflab.interfaces import rollouts
from difflab.optimisation import seeded
from difflab.simulators import MPM, Articulated, MassSpring, RigidBodies
from tests.controllers.test_episodes import differentiated
from tests.helpers import close


@pytest.fixture
def launches(monkeypatch):
    """For each rollout that was to restart its environments, whether it did."""
    made, rollout = [], rollouts.rollout_with_restarts

    def noted(*given):
        made.append(False)
        made[-1] = (found := rollout(*given)) is not None
        return found

    monkeypatch.setattr(rollouts, "rollout_with_restarts", noted)
    return made


def check_against_calls(launches, sim, task, learned=(), tolerance=1e-9, **keywords):
    policy = MLP(sim.observation_size + task.goal_size, sim.action_size, 8).to(sim.device, sim.dtype)
    called, found = copy.deepcopy(policy), []
    called.register_forward_hook(lambda *_: None)
    for one in (called, policy):
        launches.clear()
        terms = Trainer(sim, one, task, **keywords).losses(seeded(0))
        found.append(differentiated(terms, [*one.parameters(), *learned]))
    close(*found, tolerance)
    assert set(launches) == {True}
    whole = copy.copy(task)
    whole.ends_episode = lambda sim, state: torch.zeros_like(dl.age(state), dtype=torch.bool)
    assert abs(sum(Trainer(sim, policy, whole, **keywords).losses(seeded(0))).item() / found[0][0] - 1) > 1e-3


@dl.stage
def sway(now, next, p):
    next.count = now.count + 1
    next.x[0] = 1.05 * now.x[0] + 0.1 * p.action[0] + 0.05 * p.time
    next.x[1] = now.x[1] + 0.1 * now.x[0] + 0.01 * (p.clock % 3)


class Scatter(Task):
    """Its start is learned and has an age, and its goal has no axis of time."""

    goal_size = 2

    def __init__(self, steps, interval, centre):
        super().__init__(steps, interval)
        self.centre = centre

    def start(self, sim, batch, generator):
        x = self.centre + torch.randn(batch, 2, generator=generator).to(self.centre) / 3
        return sim.initial_state(x=x).replace(clock=int(torch.randint(5, (), generator=generator)))

    def goal(self, sim, start, generator):
        return -start.x

    def cost(self, sim, path, goal):
        return (path.x[1:] - goal).square().sum(-1) + dl.age(path)[1:] / 100

    def ends_episode(self, sim, state):
        is_out = ~(state.x.norm(dim=1) <= 1.5) ^ ((state.x[:, 0].sin() / 2 < -0.4) & (state.x.amax(1) > 0))
        is_late = (dl.age(state) >= 11) & (state.x.max(1).values.exp().clamp(max=2).log().tanh() > 0.1)
        return is_out | is_late | (state.count >= 24)


@pytest.mark.parametrize(("interval", "truncate", "batch"), [(1, 41, 19), (2, 8, 3), (1, 1, 3)])
def test_a_simulator_of_ones_own(launches, device, interval, truncate, batch):
    state = {"x": [0.0, 0.0], "count": torch.tensor(0)}
    sim = dl.Simulator(state=state, stages=[sway], action_size=1, dt=0.1, substeps=2, dtype=torch.float64).to(device)
    task = Scatter(41 if truncate > 1 else 14, interval, nn.Parameter(sim.default_x + 0.1))
    learned = [task.centre] * (truncate == 41)  # a graph serves one window
    task.centre.requires_grad_(bool(learned))
    check_against_calls(launches, sim, task, learned, batch=batch, truncate=truncate)


@dl.stage
def lean(now, next, p):
    next.count = now.count + p.stride
    next.x[0] = p.growth * now.x[0] + 0.1 * p.action[0] + p.wind[0]
    next.x[1] = now.x[1] + p.lag * now.x[0] + p.wind[1]


class Leaning(dl.Simulator):
    def __init__(self):
        state, parameters = {"x": [0.0, 0.0], "count": torch.tensor(0)}, {"rate": 0.05, "wind": [0.0, 0.0], "lag": 0.1}
        super().__init__(state=state, parameters=parameters, stages=[lean], action_size=1, substeps=2)

    def derive(self, values, shapes):
        return {**values, "growth": values["rate"].exp(), "stride": 1 + (values["rate"] > 0.05).int()}


class Weather(nn.Module):
    """One parameter is drawn, one is drawn and learned, and one is only learned."""

    def __init__(self):
        super().__init__()
        self.gust, self.lag = (nn.Parameter(torch.tensor(size).double()) for size in (0.02, 0.1))

    def forward(self, batch, generator):
        drawn = torch.rand(batch, 3, generator=generator).to(self.gust)
        return {"rate": drawn[:, 0] / 10, "wind": self.gust * drawn[:, 1:], "lag": self.lag}


@pytest.mark.parametrize(
    ("interval", "truncate", "batch"), [(1, 41, 19), pytest.param(2, 8, 3, marks=pytest.mark.slow)]
)
def test_each_episode_has_its_own_parameters(launches, device, interval, truncate, batch):
    sim, weather = Leaning().double().to(device), Weather().to(device)
    task, learned = Scatter(41, interval, sim.default_x + 0.1), list(weather.parameters())
    check_against_calls(launches, sim, task, learned, batch=batch, truncate=truncate, parameters=weather)


class Scaled(nn.Module):
    """Draws a parameter between its value and a learned multiple of that."""

    def __init__(self, sim, name):
        super().__init__()
        self.name, self.value, self.spread = name, getattr(sim, name), nn.Parameter(torch.tensor(0.2).to(sim.dtype))

    def forward(self, batch, generator):
        factors = 1 + self.spread * torch.rand(batch, *[1] * self.value.dim(), generator=generator)
        return {self.name: factors * self.value}


class Stumbling(Steer):
    def start(self, sim, batch, generator):
        start = super().start(sim, batch, generator)
        self.edge = float(start.x[0, 0, 0]) + 4 * sim.dt
        return start.replace(v=start.v + torch.rand(batch, 1, 1, generator=generator).to(start.v) / 2 + 0.3)

    def ends_episode(self, sim, state):
        return state.x[:, 0, 0] > self.edge


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scene"), [(MassSpring, "walker"), (RigidBodies, "strider"), (MPM, "biped")])
def test_robots_of_points(launches, kind, scene):
    sim, task = kind.from_scene(scene, dtype=torch.float64), Stumbling(40, speed=1, interval=2)
    check_against_calls(launches, sim, task, tolerance=1e-6, batch=3, truncate=20)
    drawn = Scaled(sim, "density" if kind is MPM else "mass")
    check_against_calls(launches, sim, task, [drawn.spread], 1e-6, batch=3, parameters=drawn)


class Balancing(Task):
    def start(self, sim, batch, generator):
        return sim.initial_state(qpos=(torch.rand(batch, 2, generator=generator) / 5 - 0.1).to(sim.dtype))

    def cost(self, sim, path, goal):
        return path.qpos[1:].square().sum(-1)

    def ends_episode(self, sim, state):
        return state.qpos[:, 1].abs() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_a_pole_on_a_cart(launches, tmp_path, dtype, tolerance):
    (file := tmp_path / "pole.xml").write_text("""<mujoco><option timestep="0.01"/><worldbody>
        <body><joint name="rail" type="slide" axis="1 0 0" range="-.01 .01"/><geom size=".1" contype="0"/>
        <body><joint axis="0 1 0" damping=".01"/><geom type="capsule" fromto="0 0 0 0 0 .6" size=".03" contype="0"/>
        </body></body></worldbody><actuator><motor joint="rail" gear="10"/></actuator></mujoco>""")
    sim = Articulated(file, substeps=2, dtype=dtype)
    check_against_calls(launches, sim, Balancing(80), tolerance=tolerance, batch=16)
    drawn = Scaled(sim, "body_mass")
    check_against_calls(launches, sim, Balancing(80), [drawn.spread], tolerance, batch=16, parameters=drawn)
