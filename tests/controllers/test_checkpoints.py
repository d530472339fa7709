"""A checkpoint goes on only with the training that wrote it."""

import argparse
import copy
import dataclasses
import datetime
import logging
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import difflab as dl
from difflab import descriptions, storage
from difflab.controllers import MLP, ActorCritic, Trainer
from difflab.simulators import MPM, MassSpring
from tests.controllers.drifting import Stay, drifter


def weighted(weight):
    class Weighted(Stay):
        def cost(self, sim, path, goal):
            return weight * super().cost(sim, path, goal)

    return Weighted(6, [0.2, 0.6])


def rewritten():
    class Weighted(Stay):
        def cost(self, sim, path, goal):
            return super().cost(sim, path, goal).sqrt()

    return Weighted(6, [0.2, 0.6])


def configured(weight, resume=False):
    options = argparse.Namespace(weights={"place": weight}, resume=resume)

    class Configured(Stay):
        def cost(self, sim, path, goal):
            return options.weights["place"] * super().cost(sim, path, goal)

    return Configured(6, [0.2, 0.6])


def layers(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, 1)).double()


def learning_k(**keywords):
    return with_k(nn.Parameter(torch.tensor(1.1, dtype=torch.float64)), **keywords)


def with_k(k, x=0.0):
    sim = drifter()
    sim.k, sim.default_x = k, torch.tensor([x], dtype=torch.float64)
    return sim


def other_physics():
    @dl.stage
    def drift(now, next, p):
        next.x[0] = p.k * now.x[0] - 0.1 * p.action[0]

    given = {"action_size": 1, "dt": 0.1, "dtype": torch.float64}
    return dl.Simulator(state={"x": [0.0]}, parameters={"k": 1.1}, stages=[drift], **given)


def train(file, sim=None, policy=None, task=None, kind=Trainer, rate=0.01, callback=None, **keywords):
    trainer = kind(sim or drifter(), policy := policy or layers(), task or weighted(1), batch=2, **keywords)
    optimiser = torch.optim.Adam(policy.parameters(), rate)
    return trainer.train(3, optimiser, progress=False, checkpoint=file, callback=callback)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ({}, {"task": Stay(6, [0.2, 0.6])}, "task was Weighted, and is Stay"),
        ({"task": Stay(6, [0.2, 0.6])}, {"task": Stay(6, [0.2, 0.6], edge=2)}, r"task\.edge was 1, and is 2"),
        ({}, {"task": weighted(2)}, r"task\.cost's weight was 1, and is 2"),
        ({"task": configured(1)}, {"task": configured(2)}, r"options\.weights\['place'\] was 1, and is 2"),
        ({}, {"task": rewritten()}, r"task\.cost's code has changed"),
        ({}, {"policy": layers(nn.ReLU)}, r"policy\.1 was Tanh, and is ReLU"),
        ({}, {"sim": with_k(1.2)}, r"sim\.k was 1\.1, and is 1\.2"),
        ({}, {"sim": drifter(dt=0.2)}, r"dt was 0\.1, and is 0\.2"),
        ({}, {"sim": other_physics()}, "code has changed"),
        ({"sim": learning_k()}, {"sim": learning_k(x=1.0)}, "default_x was 0, and is 1"),
        ({"sim": learning_k()}, {"sim": with_k(nn.Parameter(torch.tensor(1.2).double()))}, r"sim\.k was 1\.1"),
        ({"parameters": {"k": 1.0}}, {"parameters": {"k": 0.9}}, r"parameters\['k'\] was 1"),
        ({}, {"truncate": 3}, "truncate was 6, and is 3"),
        ({}, {"kind": ActorCritic}, "trainer was 'Trainer', and is 'ActorCritic'"),
        ({}, {"rate": 0.1}, r"learning rates\[0\] was 0\.01"),
    ],
)
def test_a_checkpoint_of_another_training_is_refused_and_kept(tmp_path, before, now, message):
    losses, kept = train(file := tmp_path / "kept.safetensors", **before), file.read_bytes()
    with pytest.raises(ValueError, match=f"another training: .*{message}.*name another file"):
        train(file, **now)
    assert file.read_bytes() == kept
    assert train(file, **before) == losses


class Logging(Stay):
    calls = 0

    def __init__(self, name):
        super().__init__(6, [0.2, 0.6])
        self.log, self.costs = logging.getLogger(name), []

    def cost(self, sim, path, goal):
        self.calls += 1
        self.costs.append(super().cost(sim, path, goal))
        return self.costs[-1]


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_task_may_keep_notes_and_a_stopped_training_may_take_another_rate(tmp_path, is_rebuilt):
    file, task, sim = tmp_path / "kept.safetensors", Logging("one"), learning_k()
    with pytest.raises(ZeroDivisionError):
        train(file, sim, task=task, callback=lambda step, _: 1 / (step - 2) is None)
    first = task.costs[0].sum().item() / 2
    sim, task = (learning_k(), Logging("two")) if is_rebuilt else (sim, task)
    losses = train(file, sim, task=task, rate=0.001)
    assert (len(losses), losses[0]) == (4, pytest.approx(first))


def test_an_option_that_the_task_does_not_read_may_change(tmp_path):
    file = tmp_path / "kept.safetensors"
    assert train(file, task=configured(1)) == train(file, task=configured(1, resume=True))


def reading(setup, expression):
    """A task whose cost has a factor that it takes from its program's globals."""
    source = f"""{setup}
class Reading(Stay):
    def cost(self, sim, path, goal):
        return ({expression}) * super().cost(sim, path, goal)
"""
    exec(f"import argparse, enum\n{source}", names := {"__name__": __name__, "Stay": Stay})
    task = names["Reading"](6, [0.2, 0.6])
    task.given = names.get("given")
    return task


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        ("MODE = 'mode {w}'", "1 + (MODE == 'mode 1')"),
        ("given = argparse.Namespace(w={w}, resume={r})", "self.given.w"),
        ("given = argparse.Namespace(w={w}, resume={r})", "getattr(self.given, 'w')"),
        ("o = argparse.Namespace(w={w}, resume={r})\ndef weight(of): return of.w", "weight(o)"),
        ("class Options: w, resume = {w}, {r}", "Options.w"),
        ("class Options:\n w, resume = {w}, {r}\n def weight(self): return self.w\no = Options()", "o.weight()"),
        ("o = dict(w={w}, resume={r})", "o.get('w', 0)"),
        ("o, key = dict(w={w}), 'w'", "o[key]"),
        ("o = [1, {w}]", "sum(o)"),
        ("o = {{0, {w}}}", "max(o)"),
        ("o = enum.Enum('Mode', 'a b')({w})", "o.value"),
        ("w, log = {w}, [{r}]", "log.append(1) or w"),
        ("o = dict(w={w})", "o.setdefault('w', 0)"),
        ("w, device = {w}, 'cuda:{r}'", "w * bool(device)"),
    ],
)
def test_what_a_task_reads_from_its_program_counts_and_nothing_else(tmp_path, setup, expression):
    file = tmp_path / "kept.safetensors"
    losses = train(file, task=reading(setup.format(w=1, r=0), expression))
    assert train(file, task=reading(setup.format(w=1, r=1), expression)) == losses
    with pytest.raises(ValueError, match="another training"):
        train(file, task=reading(setup.format(w=2, r=0), expression))


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, seen):
        self.mean = 0.9 * self.mean + 0.1 * seen.detach().mean(0)
        return seen - self.mean


class Projecting(nn.Module):
    """All but `gain` and `last` are drawn from the seed."""

    def __init__(self, seed=0):
        super().__init__()
        self.gain, self.last, self.centre = nn.Parameter(torch.rand(())), nn.Linear(3, 1), RunningMean()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.register_buffer("projection", torch.randn(2, 3))
            self.register_buffer("phases", torch.randn(3, dtype=torch.complex64))
            self.frozen, self.left_out = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)
            self.deep = nn.Linear(3, 3).requires_grad_(False)
        for _ in range(14):
            self.deep = nn.Sequential(self.deep)
        self.double()

    def forward(self, seen):
        features = self.centre(seen) @ self.projection + self.phases.imag
        return self.gain * self.last(self.left_out(self.deep(self.frozen(features))))


def train_last(file, policy, callback=None):
    optimiser = torch.optim.Adam([policy.gain, *policy.last.parameters()], 0.01)
    trainer = Trainer(drifter(), policy, weighted(1), batch=2)
    return trainer.train(3, optimiser, progress=False, checkpoint=file, callback=callback)


def test_a_training_goes_on_exactly_with_the_same_frozen_weights_and_its_running_mean(tmp_path):
    file, first, second = tmp_path / "kept.safetensors", Projecting(), Projecting()
    expected = train_last(None, whole := copy.deepcopy(first))
    with pytest.raises(ZeroDivisionError):
        train_last(file, first, callback=lambda step, _: 1 / (step - 2) is None)
    assert train_last(file, second) == expected
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["projection", "phases", "frozen", "left_out", "deep"])
def test_other_untrained_weights_are_refused_and_left_as_they_are(tmp_path, name):
    train_last(file := tmp_path / "kept.safetensors", Projecting())
    setattr(other := Projecting(), name, getattr(Projecting(seed=1), name))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=rf"another training: policy\.{name}.* has changed.*torch\.manual_seed"):
        train_last(file, other)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: f"prices-2026-03-0{n}.csv",
        lambda n: f"./data{n}.npy",
        lambda n: Path(f"data{n}.npy"),
        lambda n: str(uuid.UUID(int=n)),
        lambda n: datetime.date(2026, 3, n),
        lambda n: int(time.time()) + 10 * n,
        lambda n: time.time() + 10 * n,
        lambda n: ["mps", "kph"][n - 1],
    ],
)
def test_a_setting_counts_though_it_looks_like_a_time_a_place_or_a_device(tmp_path, make):
    file, first, second = tmp_path / "kept.safetensors", weighted(1), weighted(1)
    first.setting, second.setting = make(1), make(2)
    train(file, task=first)
    with pytest.raises(ValueError, match=r"task\.setting was .*, and is .*to a callback"):
        train(file, task=second)


COST = "def cost(x):\n    if x is None: pass\n    return x.sum(dim=0) if x else 2\n"


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("(x):", '(x):\n    """What it is for."""', False),
        ("def", "# Why.\n\ndef", False),
        (": pass", ":\n        pass", False),
        ("2", "3", True),
        ("dim", "axis", True),
        ("sum", "mean", True),
        ("if x else", "if not x else", True),
    ],
)
def test_only_an_edit_to_what_code_does_is_a_difference(old, new, counts):
    def described(source):
        exec(source, names := {"__name__": __name__})
        return descriptions.describe({"cost": names["cost"]})

    assert bool(descriptions.differences(described(COST), described(COST.replace(old, new)))) == counts


def test_a_checkpoint_without_a_description_goes_on(tmp_path):
    losses = train(file := tmp_path / "kept.safetensors", policy=MLP(2, 1).double())
    content = storage.load_tree(file, "checkpoint", 1)
    storage.save_tree(file, "checkpoint", 1, {name: content[name] for name in ("optimisation", "settings")})
    assert train(file, policy=MLP(2, 1).double()) == losses


def test_a_checkpoint_may_be_in_the_home_and_a_missing_folder_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert train("~/kept.safetensors") == train("~/kept.safetensors")
    assert (tmp_path / "kept.safetensors").is_file()
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        train("~/absent/kept.safetensors", task=(task := Logging("one")))
    assert not task.calls


@pytest.mark.parametrize(("kind", "scene"), [(MassSpring, "walker"), (MPM, "biped")])
def test_a_built_in_is_described_alike_when_used_and_otherwise_after_one_change(kind, scene):
    used = kind.from_scene(scene)
    before = descriptions.describe({"sim": kind.from_scene(scene)})
    used.initial_state(), used.observation_size, used.parameter_values()
    assert not descriptions.differences(before, descriptions.describe({"sim": used}))
    used.default_x[3, 0] += 1e-3
    assert descriptions.differences(before, descriptions.describe({"sim": used})) == ["sim.default_x"]


def test_rounding_is_no_difference_but_an_order_is():
    values = np.random.default_rng(0).random(1024)
    before = descriptions.describe({"values": values})
    assert not descriptions.differences(before, descriptions.describe({"values": values.astype(np.float32)}))
    assert descriptions.differences(before, descriptions.describe({"values": np.roll(values, 256)}))


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float


@pytest.mark.parametrize("make", [Slotted, lambda x: [0.0] * 299 + [x], lambda x: ["a"] * 299 + [str(x)]])
def test_slots_and_the_end_of_a_long_list_count(make):
    first, same, other = (descriptions.describe({"task": make(x)}) for x in (1.0, 1.0, -1.0))
    assert not descriptions.differences(first, same)
    assert descriptions.differences(first, other)
