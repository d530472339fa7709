"""`dl.linearise`: its two modes, the lanes and memory of its tangents, and tangent spaces."""

import math

import pytest
import taichi as ti
import torch
from hypothesis import given, strategies

import difflab as dl
from difflab.runtime.jacobian_plan import _overlaid
from difflab.simulation import linearisation
from tests.engine.chain import N, advance, advance_by_hand, chain, pull, pull_all
from tests.helpers import close

DOUBLE = {"dtype": torch.float64}


def chain_by_torch(inputs, substeps):
    x, v, action, stiffness = inputs.split([N, N, N - 1, 1])
    for _ in range(substeps):
        stretch = x.diff() - 0.1
        v = v + 0.004 / substeps * torch.nn.functional.pad(stiffness * (stretch + stretch**3) + action, (1, 1)).diff()
        x = x + 0.004 / substeps * v
    return torch.cat([x, v])


def assert_chain_is_right(sim, batch, tolerance=1e-12):
    inputs = torch.rand(batch, 3 * N, **DOUBLE)
    x, v, action, stiffness = inputs.to(sim.device, sim.dtype).split([N, N, N - 1, 1], 1)
    state, own = sim.initial_state(x=x, v=v), {"stiffness": stiffness[:, 0]}
    found = dl.linearise(sim, state, action, parameters=own, by_parameters=["stiffness"])
    expected = torch.func.vmap(torch.func.jacrev(chain_by_torch), (0, None))(inputs, sim.substeps)
    close(torch.cat(found, 2), expected, tolerance)


@pytest.fixture
def modes(monkeypatch):
    """Those that are used, as "_columns" and "_rows"."""
    used = set()
    for name in ("_columns", "_rows"):
        find = getattr(linearisation, name)
        monkeypatch.setattr(linearisation, name, lambda *given, name=name, find=find: used.add(name) or find(*given))
    return used


@pytest.mark.parametrize(("batch", "substeps"), [(1, 1), (1, 3), (2, 1), (11, 3)])
def test_tangents_as_lanes_on_one_thread_and_on_several(batch, substeps, shared_by_threads, modes, device):
    sim = chain(substeps=substeps, device=device)
    assert_chain_is_right(sim, batch)
    with shared_by_threads():
        assert_chain_is_right(sim, batch)
    assert modes == {"_columns"}


def test_threads_do_not_share_the_memory_of_tangents(shared_by_threads):
    with shared_by_threads():
        assert_chain_is_right(chain(substeps=20), 600)


def test_single_precision():
    assert_chain_is_right(chain(dtype=torch.float32), 3, 1e-6)


@pytest.mark.parametrize("stages", [[pull_all, advance.over(N)], [pull.over(N - 1), advance_by_hand.over(N)]])
def test_torch_code_and_written_adjoints_take_reverse_mode(stages, modes):
    assert_chain_is_right(chain(stages), 2)
    assert modes == {"_rows"}


@dl.stage
def gather(now, next, p, i):
    next.x[0] += now.x[0] * p.weights[i] ** 2


@pytest.mark.parametrize(("count", "mode"), [(1, "_columns"), (200, "_rows")])
def test_the_cheaper_mode_is_taken(count, mode, modes):
    weights = torch.rand(count, **DOUBLE)
    sim = dl.Simulator(state={"x": [3.0]}, parameters={"weights": weights}, stages=[gather.over(count)])
    close(dl.linearise(sim, sim.initial_state(), by_parameters=["weights"])[2][0, 0], 6 * weights)
    assert modes == {mode}


def test_one_value_for_all_elements_has_one_column(modes):
    class Gathering(dl.Simulator):
        def declare(self, shapes):
            return {"weights": dl.Allowed((5,), each=True)}

    sim = Gathering(state={"x": [3.0]}, parameters={"weights": 2.0}, stages=[gather.over(5)], **DOUBLE)
    close(dl.linearise(sim, sim.initial_state(), by_parameters=["weights"])[2], [[[5 * 6 * 2.0]]])
    assert modes == {"_columns"}


@dl.stage
def square_in_place(now, next, p):
    now.work = now.x[0]
    for i in range(1, 8):
        now.work *= now.x[i]
    for i in range(8):
        next.x[i] = now.work * now.x[i]


def test_a_stage_that_overwrites_what_it_read():
    sim = dl.Simulator(state={"x": torch.rand(8, **DOUBLE)}, scratch={"work": ()}, stages=[square_in_place])
    x = torch.rand(5, 8, **DOUBLE) + 0.5
    expected = torch.func.vmap(torch.func.jacrev(lambda x: x.prod() * x))(x)
    close(dl.linearise(sim, sim.initial_state(x=x))[0], expected)


@dl.stage
def blend(now, next, p, i):
    now.target[i] += now.first[i] * ti.sin(now.second[(i + 1) % 9])


@dl.stage
def keep(now, next, p, i):
    next.target[i] = now.first[i] + now.second[i]


@given(strategies.randoms(use_true_random=False))
def test_stages_pass_over_only_tangents_that_are_zero(draw):
    names, stages = ["a", "b", "c"], []
    for target in "uvw":
        stages += [
            blend.over(9).bind(target=target, first=draw.choice(names), second=draw.choice(names))
            for _ in range(draw.randint(1, 2))
        ]
        names.append(target)
    stages += [keep.over(9).bind(target=own, first=draw.choice(names), second=draw.choice(names)) for own in "abc"]
    state = {name: torch.rand(9, **DOUBLE) for name in "abc"}
    sim = dl.Simulator(state=state, scratch=dict.fromkeys("uvw", 9), stages=stages)
    forward = dl.linearise(sim, sim.initial_state(2))[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linearisation, "_ROW_OVER_COLUMN", 0)
        close(forward, dl.linearise(sim, sim.initial_state(2))[0])


def test_an_error_names_the_environment_of_the_whole_batch(monkeypatch):
    monkeypatch.setattr(linearisation, "_PIECE_BYTES", 1)
    sim, v = chain(), torch.zeros(3, N, **DOUBLE)
    v[2, 0] = math.nan
    with pytest.raises(dl.SimulationError, match="in environment 2"):
        dl.linearise(sim, sim.initial_state(v=v))


@given(strategies.lists(strategies.tuples(*[strategies.integers(1, 9)] * 3), max_size=12))
def test_fields_that_live_together_lie_apart(fields):
    sizes = {number: size for number, (size, _, _) in enumerate(fields)}
    lives = {number: range(first, first + length) for number, (_, first, length) in enumerate(fields)}
    offsets = _overlaid(sizes, lives)
    taken = [(t, offsets[n] + k) for n in sizes for t in lives[n] for k in range(sizes[n])]
    assert len(set(taken)) == len(taken)


@dl.stage
def swing(now, next, p):
    spin = now.spin + p.dt * (p.action[0] - 9.8 * now.arm[1])
    cosine, sine = ti.cos(p.dt * spin), ti.sin(p.dt * spin)
    next.arm[0], next.arm[1] = cosine * now.arm[0] - sine * now.arm[1], sine * now.arm[0] + cosine * now.arm[1]
    next.spin = spin


class Pendulum(dl.Simulator):
    """Its angle is kept as a cosine and a sine, after its spin."""

    def __init__(self, **keywords):
        state = {"spin": 0.0, "arm": [1.0, 0.0]}
        super().__init__(state=state, stages=[swing], action_size=1, dt=0.1, **DOUBLE | keywords)

    @dl.hook
    def tangent_basis(self, state):
        return {"arm": torch.stack([-state.arm[:, 1], state.arm[:, 0]], 1)[..., None]}


@pytest.mark.parametrize("ratio", [0, 100], ids=["reverse", "forward"])
def test_a_users_tangent_space(ratio, monkeypatch, device):
    monkeypatch.setattr(linearisation, "_ROW_OVER_COLUMN", ratio)
    sim, angle = Pendulum(device=device), torch.tensor([0.3, 2.0, -3.0], **DOUBLE)
    state = sim.initial_state(spin=angle / 2, arm=torch.stack([angle.cos(), angle.sin()], 1))
    by_state, by_action = dl.linearise(sim, state, tangent_space=True)
    close(by_state, [[[1, -0.98 * cosine], [0.1, 1 - 0.098 * cosine]] for cosine in angle.cos().tolist()])
    close(by_action, [[[0.1], [0.01]]] * 3)
    assert dl.linearise(sim, state)[0].shape == (3, 3, 3)
    assert dl.linearise(sim, sim.initial_state(0), tangent_space=True)[0].shape == (0, 2, 2)


def with_basis(bases):
    class Chain(dl.Simulator):
        def tangent_basis(self, state):
            return bases

    given = {"scratch": {"force": N}, "parameters": {"stiffness": 100.0, "rest_length": 0.1}, "action_size": N - 1}
    state = {"x": torch.rand(N, **DOUBLE), "v": torch.zeros(N)}
    return Chain(state=state, stages=[pull.over(N - 1), advance.over(N)], dt=0.004, **given)


@given(strategies.integers(0, N), strategies.integers(0, 3), strategies.integers(0, 3))
def test_any_basis_gives_least_squares(places, speeds, first):
    x, v = torch.randn(1, N, places, **DOUBLE), torch.randn(1, 3, speeds, **DOUBLE)
    sim, basis = (
        with_basis({("v", first): v, "x": x}),
        torch.block_diag(x[0], torch.eye(first), v[0], torch.eye(3 - first)),
    )
    (A, B), found = (dl.linearise(sim, sim.initial_state(2), tangent_space=own) for own in (False, True))
    close(found[0], basis.pinverse() @ A @ basis, 1e-7)
    close(found[1], basis.pinverse() @ B, 1e-7)


@pytest.mark.parametrize(
    ("bases", "message"),
    [
        (torch.ones(1, N, 1), "must return a dict"),
        ({"y": torch.ones(1, N, 1)}, "Unknown float field 'y'"),
        ({"x": torch.ones(N, 1)}, r"\(batch, size, freedoms\) = \(1, 6, ...\), not shape \(6, 1\)"),
        ({("x", 5): torch.ones(1, 2, 1)}, "first of 2 entries of 'x' must be at most 4"),
        ({("x", 1): torch.ones(1, 2, 1), ("x", 2): torch.ones(1, 2, 1)}, "two bases for one entry"),
        ({"x": torch.ones(1, N, 7)}, "7 freedoms"),
        ({"x": torch.ones(1, N, 2)}, "independent"),
        ({"x": torch.zeros(1, N, 1)}, "independent"),
    ],
)
def test_a_wrong_basis_is_named(bases, message):
    sim = with_basis(bases)
    with pytest.raises((TypeError, ValueError), match=message):
        dl.linearise(sim, sim.initial_state(), tangent_space=True)
