"""What every simulator and every image module promises. A subclass says how to build one, and what it computes."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import difflab as dl
from difflab.controllers import MLP
from difflab.errors import RangeError
from difflab.program.state import fields_of
from difflab.torch_ops import bridge, library
from difflab.vision import ParticleRenderer
from difflab.vision.render.renderer import Renderer
from tests.guarding import guard_all_indices
from tests.helpers import close

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
POISONS = torch.nan, torch.inf, -torch.inf, 1e30, -3e9


def poisoned(tensor):
    """Copies with each poison in one entry, in a third of them, and in all."""
    for poison in POISONS if tensor.numel() else ():
        for count in (1, tensor.numel() // 3, tensor.numel()):
            wrong = tensor.detach().clone(memory_format=torch.contiguous_format)
            wrong.view(-1)[torch.randperm(wrong.numel())[:count]] = poison
            yield wrong


def assert_compiles(function, leaves, backend):
    """`function()` is one graph with the eager value and gradients, also once the leaves have changed."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for _ in range(2):
        losses = function(), compiled()
        close(losses[1], losses[0], 1e-8)
        eager, found = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses)
        assert any(gradient.any() for gradient in eager)
        for actual, expected in zip(found, eager, strict=True):
            close(actual, expected, 1e-8)
        with torch.no_grad():
            for leaf in leaves:
                leaf.mul_(0.99)


def assert_ops_are_well_formed(function):
    with bridge.logged_calls() as calls:
        function()
    assert calls
    for operation, call in dict(calls).items():
        inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in call.inputs]
        torch.library.opcheck(torch.ops.difflab.forward, (library.handle(operation), inputs, call.integers, call.reals))


def assert_nothing_stays_behind(module, dtype, device):
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        assert tensor.device.type == device.type, name
        assert tensor.dtype == dtype or not tensor.is_floating_point(), name


def assert_modes_agree(function, given, tolerance=1e-9):
    """⟨u, J v⟩ equals ⟨Jᵀ u, v⟩, for two tangents v that share one run. `given` is a dict of tensors."""
    drawn = {name: torch.randn(2, *own.shape, dtype=own.dtype).to(own) for name, own in given.items()}
    tangents = {
        name: drawn[name] * own.detach().nan_to_num(0, 0, 0).abs().amax().clamp(min=1e-3)
        for name, own in given.items()
        if own.numel()
    }
    tangents = drawn | tangents
    primals = {name: own.detach().contiguous() for name, own in given.items()}
    pushed = torch.func.vmap(lambda tangent: torch.func.jvp(function, (primals,), (tangent,))[1])(tangents)
    leaves = {name: own.clone().requires_grad_() for name, own in primals.items()}
    result = function(leaves)
    seed = torch.arange(result.numel()).to(result).cos().view(result.shape)
    gradients = torch.autograd.grad(result, list(leaves.values()), seed, materialize_grads=True)
    for k in range(2):
        terms = torch.stack([(own * tangents[name][k]).sum() for name, own in zip(leaves, gradients, strict=True)])
        assert terms.any()
        assert abs((seed * pushed[k]).sum() - terms.sum()) <= tolerance * terms.abs().sum()


def assert_curvature_is_right(function, given, tolerance=1e-5):
    """A Hessian-vector product equals central differences of gradients. `given` is a dict of float64 tensors.

    Entries that are 0 or not finite stay as they are, since such a parameter is often at the end of its range.
    """
    given = {name: own.detach().clone() for name, own in given.items()}
    direction = [torch.randn(own.shape, dtype=own.dtype).to(own) * own.nan_to_num(0, 0, 0) for own in given.values()]

    def gradients(by, **keywords):
        leaves = [(own + by * change).requires_grad_() for own, change in zip(given.values(), direction, strict=True)]
        result = function(dict(zip(given, leaves, strict=True))).flatten()
        loss = (result + torch.arange(len(result)).to(result)).sin().sum()
        return leaves, torch.autograd.grad(loss, leaves, materialize_grads=True, **keywords)

    leaves, first = gradients(0, create_graph=True)
    slope = sum((own * change).sum() for own, change in zip(first, direction, strict=True))
    products = torch.autograd.grad(slope, leaves, materialize_grads=True)
    assert any(own.any() for own in products)
    left = {name: place for place, name in enumerate(given) if products[place].numel()}
    errors = {name: [] for name in left}
    for step in (1e-6, 1e-7, 1e-8):  # a long one may cross a kink, and a short one magnifies rounding
        after, before = gradients(step)[1], gradients(-step)[1]
        for name, place in list(left.items()):
            expected = (after[place] - before[place]) / (2 * step)
            rounding = 1e-7 * (1 + first[place].detach().abs().max())
            errors[name].append(
                float((products[place] - expected).abs().max() / (expected.abs().max() + rounding / tolerance))
            )
            if errors[name][-1] <= tolerance:
                del left[name]
        if not left:
            return
    raise AssertionError({name: errors[name] for name in left})


class ImageContract:
    """For a renderer or an operator on images."""

    single_tolerance = 1e-3
    atomic_tolerance = 1e-5  # between two runs in float32, where the order of sums varies

    def make(self, **placement):
        raise NotImplementedError

    def inputs(self):
        """Float64 tensors on the CPU, for a batch of two."""
        raise NotImplementedError

    def reference(self, module, p, *inputs):
        """The result for one environment in plain torch, with the parameters in `p`."""
        raise NotImplementedError

    @pytest.fixture
    def module(self, device):
        module = self.make(dtype=torch.float64, device=device)
        for name in getattr(module, "_parameter_names", ()):
            setattr(module, name, torch.nn.Parameter(getattr(module, name)))
        return module

    @pytest.fixture
    def given(self, device):
        return [tensor.to(device).requires_grad_() for tensor in self.inputs()]

    @staticmethod
    def loss(image):
        return (image.flatten() * torch.arange(image.numel()).to(image).cos()).sum()

    def test_gradients_match_finite_differences(self, module, given):
        assert len(dl.gradcheck(module, *given, forward_mode=False)) == len(given) + len(list(module.parameters()))

    def test_values_and_gradients_match_plain_torch(self, module, given):
        p, leaves = SimpleNamespace(**dict(module.named_parameters())), [*given, *module.parameters()]
        images = module(*given), torch.stack([self.reference(module, p, *own) for own in zip(*given, strict=True)])
        close(*images, 1e-9)
        for pair in zip(*(torch.autograd.grad(self.loss(image), leaves) for image in images), strict=True):
            close(*pair, 1e-8)

    @staticmethod
    def as_function(module, given):
        """Of one dict with its parameters and inputs; and that dict."""

        def image(tensors):
            weights = {name: tensors[name] for name, _ in module.named_parameters()}
            return torch.func.functional_call(module, weights, tuple(tensors[str(k)] for k in range(len(given))))

        return image, dict(module.named_parameters()) | {str(k): own for k, own in enumerate(given)}

    def test_tangents_agree_with_gradients(self, module, given):
        assert_modes_agree(*self.as_function(module, given))

    def test_second_derivatives_match_differences_of_gradients(self, module, given):
        assert_curvature_is_right(*self.as_function(module, given))

    def test_torch_func_equals_autograd(self, module, given):
        def loss(weights, inputs):
            return self.loss(torch.func.functional_call(module, weights, tuple(inputs)))

        weights = dict(module.named_parameters())
        apart = torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(weights, [x[:, None] for x in given])
        for member in range(2):
            own = [x[member : member + 1] for x in given]
            expected = torch.autograd.grad(loss(weights, own), [*weights.values(), *own])
            for found, right in zip([*apart[0].values(), *apart[1]], expected, strict=True):
                close(found[member], right)

    def test_copies_behave_alike(self, module, given):
        for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
            close(twin(*given), module(*given))

    def test_moving_leaves_nothing_behind(self, module, given, device):
        moved = self.make(dtype=torch.float64, device="cpu").to(device, torch.float32)
        assert_nothing_stays_behind(moved, torch.float32, device)
        images = moved(*(tensor.float() for tensor in given)), module(*given)
        assert images[0].dtype == torch.float32
        close(images[0].double(), images[1], self.single_tolerance)
        close(*(torch.autograd.grad(self.loss(image), given[0])[0] for image in images), 10 * self.single_tolerance)

    def single_outcome(self, module, given):
        for name in getattr(module, "_parameter_names", ()):
            setattr(module, name, torch.nn.Parameter(getattr(module, name)))
        image = module(*(tensor.float() for tensor in given))
        return image, *torch.autograd.grad(self.loss(image), [*given, *module.parameters()])

    def test_autocast_changes_nothing(self, given, device, request):
        tolerance = 1e-5 if request.config.getoption("--device") == "cpu" else self.atomic_tolerance
        expected = self.single_outcome(self.make(dtype=torch.float32, device=device), given)
        with torch.autocast(device.type):
            module = self.make(dtype=torch.float32, device=device)
            for pair in zip(self.single_outcome(module, given), expected, strict=True):
                close(*pair, tolerance)
            narrow = [tensor.detach().to(torch.get_autocast_dtype(device.type)) for tensor in given]
            close(module(*narrow), module(*(tensor.float() for tensor in narrow)), 1e-5)

    def test_what_inference_mode_made_has_gradients_later(self, module, given, device):
        with torch.inference_mode():
            built = self.make(dtype=torch.float32, device="cpu").to(device, torch.float64)
            inferred = [tensor.clone() for tensor in given]
            for ran in (built, module):
                close(ran(*inferred), module(*given), self.single_tolerance)
            dl.gradcheck(module, *inferred)
        built.load_state_dict(module.state_dict())
        close(*(torch.autograd.grad(self.loss(ran(*given)), given[0])[0] for ran in (built, module)))
        weights = list(module.parameters())
        for pair in zip(*(torch.autograd.grad(self.loss(module(*x)), weights) for x in (inferred, given)), strict=True):
            close(*pair)

    def test_no_value_indexes_out_of_range(self, module, given, monkeypatch):
        """A renderer cannot refuse such values under `torch.func`, so they reach its kernels."""
        guard_all_indices(monkeypatch)
        monkeypatch.setattr(Renderer, "_check_values", lambda *_: None)
        shape = module(*given).shape
        for place, tensor in enumerate(given):
            for wrong in poisoned(tensor):
                with contextlib.suppress(RangeError):
                    image = module(*given[:place], wrong.requires_grad_(), *given[place + 1 :])
                    assert image.shape == shape
                    torch.autograd.grad(image.sum(), wrong)
        for name, parameter in module.named_parameters():
            for wrong in poisoned(parameter):
                with contextlib.suppress(dl.SimulationError, ValueError):
                    image = torch.func.functional_call(module, {name: wrong.requires_grad_()}, tuple(given))
                    torch.autograd.grad(image.sum(), wrong)

    def test_an_empty_batch(self, module, given):
        whole, empty = module(*given), module(*(tensor[:0] for tensor in given))
        assert (empty.shape, empty.dtype, empty.device) == ((0, *whole.shape[1:]), whole.dtype, whole.device)
        assert not torch.autograd.grad(empty.sum(), given[0])[0].any()

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_it_compiles_whole(self, module, given, backend):
        assert_compiles(lambda: self.loss(module(*given)), [*given, *module.parameters()], backend)

    def test_its_ops_pass_opcheck(self, module, given):
        assert_ops_are_well_formed(lambda: module(*given))


class SimulatorContract:
    steps = 200
    reference_tolerance = 1e-9
    single_tolerance = 1e-3
    compiles_slowly = False  # if so, the tests that need kernels of their own are slow ones

    def make(self, **placement):
        """The simulator, given `dtype` and `device`."""
        raise NotImplementedError

    def start(self, sim, batch):
        """Random state fields, on the CPU, from which everything that the simulator does happens."""
        raise NotImplementedError

    def reference(self, sim, state, action, p):
        """One step of one environment in plain torch: a dict of fields."""
        raise NotImplementedError

    def actions(self, sim, batch):
        return torch.randn(self.steps, batch, sim.action_size, dtype=torch.float64).tanh()

    @pytest.fixture
    def sim(self, device):
        return self.make(dtype=torch.float64, device=device)

    @pytest.fixture
    def given(self, sim):
        """Everything that has a gradient, for a batch of two."""
        state = sim.initial_state(**self.start(sim, 2))
        parameters = {name: value.expand(2, *value.shape[1:]) for name, value in sim.parameter_values().items()}
        floats = {name: value for name, value in parameters.items() if value.is_floating_point()}
        return {**fields_of(state), "actions": self.actions(sim, 2).to(sim.device), **floats}

    def outcome(self, sim, given, run=None, members=slice(None), **keywords):
        """The last state, and the gradients of a loss on it, for some members of the batch."""
        chosen = {name: value[:, members] if name == "actions" else value[members] for name, value in given.items()}
        leaves = {name: value.to(sim.dtype).clone().requires_grad_() for name, value in chosen.items()}
        names = fields_of(sim.initial_state())
        state = sim.initial_state(**{name: leaves[name] for name in names})
        parameters = {name: value for name, value in leaves.items() if name not in (*names, "actions")}
        if run is None:
            path = dl.rollout(sim, state, self.steps, actions=leaves["actions"], parameters=parameters, **keywords)
            last = fields_of(path[-1])
        else:
            last = run(state, leaves["actions"], parameters)
        weights = {name: torch.arange(field[0].numel()).to(field).cos() for name, field in last.items()}
        loss = sum((field.reshape(len(field), -1) * weights[name]).sum() for name, field in last.items())
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        found = dict(zip(leaves, gradients, strict=True))
        found["actions"] = found["actions"].transpose(0, 1)
        return {**last, **{f"gradient of {name}": value for name, value in found.items()}}

    def assert_same(self, actual, expected, tolerance=1e-9):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            try:
                close(actual[name], value, tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None

    @pytest.mark.parametrize("executor", ["fused", pytest.param("stepped", marks=pytest.mark.slow)])
    def test_gradients_match_finite_differences(self, sim, executor):
        state, actions = sim.initial_state(**self.start(sim, 2)), self.actions(sim, 2)
        errors = dl.gradcheck(sim, state, self.steps, actions=actions, every=50, executor=executor, forward_mode=False)
        assert {f"state.{name}" for name in fields_of(state)} <= errors.keys()
        assert ("actions" in errors) == (sim.action_size > 0)
        for name, value in sim.parameter_values().items():
            assert (f"parameters.{name}" in errors) == (value.is_floating_point() and bool(value.isfinite().any()))

    def test_values_and_gradients_match_plain_torch(self, sim, given):
        def by_reference(state, actions, parameters):
            ends = []
            for member in range(2):
                fields = {name: field[member] for name, field in fields_of(state).items()}
                values = {name: value[0] for name, value in sim.parameter_values().items()}
                p = SimpleNamespace(**values | {name: value[member] for name, value in parameters.items()})
                for action in actions[:, member]:
                    fields = self.reference(sim, SimpleNamespace(**fields), action, p)
                ends.append(fields)
            return {name: torch.stack([end[name] for end in ends]) for name in fields_of(state)}

        self.assert_same(self.outcome(sim, given), self.outcome(sim, given, by_reference), self.reference_tolerance)

    @pytest.mark.recompiles
    def test_tangents_agree_with_gradients(self, sim, given):
        self.assert_tangents_agree(sim, given)

    def assert_tangents_agree(self, sim, given):
        assert_modes_agree(self.as_function(sim), given)

    @pytest.mark.recompiles
    def test_second_derivatives_match_differences_of_gradients(self, sim, given):
        assert_curvature_is_right(self.as_function(sim), given)

    def as_function(self, sim):
        """From what is `given` to the last state."""
        names = fields_of(sim.initial_state())

        def last_state(tensors):
            state = sim.initial_state(**{name: tensors[name] for name in names})
            parameters = {name: value for name, value in tensors.items() if name not in (*names, "actions")}
            last = dl.rollout(sim, state, self.steps, actions=tensors["actions"], parameters=parameters, every=50)[-1]
            return torch.cat([field.flatten() for field in fields_of(last).values()])

        return last_state

    @pytest.mark.recompiles
    def test_fused_equals_stepped(self, sim, given):
        self.assert_same(self.outcome(sim, given, executor="fused"), self.outcome(sim, given, executor="stepped"))

    @pytest.mark.recompiles
    def test_a_batch_equals_its_members(self, sim, given):
        members = [self.outcome(sim, given, members=slice(n, n + 1)) for n in range(2)]
        joined = {name: torch.cat([member[name] for member in members]) for name in members[0]}
        self.assert_same(self.outcome(sim, given), joined)

    @pytest.mark.recompiles
    def test_environments_as_lanes_equal_a_small_batch(self, sim, given):
        """Nine leave lanes idle."""
        order = [0, 1, 1, 0, 0, 0, 1, 0, 1]
        expected = {name: value[order] for name, value in self.outcome(sim, given).items()}
        self.assert_same(self.outcome(sim, given, members=order), expected)

    def test_threads_on_one_scene_change_nothing(self, sim, given, shared_by_threads):
        expected = self.outcome(sim, given, members=slice(1))
        with shared_by_threads():
            self.assert_same(self.outcome(sim, given, members=slice(1)), expected)

    @pytest.mark.parametrize("checkpoint", [37, pytest.param(1, marks=pytest.mark.slow)])
    def test_checkpointed_equals_not(self, sim, given, checkpoint):
        whole = self.outcome(sim, given, checkpoint=None)
        self.assert_same(self.outcome(sim, given, checkpoint=checkpoint, every=16), whole, 1e-10)

    def test_continuing_equals_one_run(self, sim, given):
        def in_three_parts(state, actions, parameters):
            for part in actions.tensor_split([1, self.steps // 3]):
                state = dl.rollout(sim, state, len(part), actions=part, parameters=parameters)[-1]
            assert state.clock == self.steps
            return fields_of(state)

        self.assert_same(self.outcome(sim, given, in_three_parts), self.outcome(sim, given))

    def test_a_call_is_one_step(self, sim):
        state, actions = sim.initial_state(**self.start(sim, 2)), self.actions(sim, 2)[:1].to(sim.device)
        self.assert_same(fields_of(sim(state, actions[0])), fields_of(dl.rollout(sim, state, 1, actions=actions)[-1]))

    @pytest.mark.recompiles
    def test_a_closed_loop_equals_its_actions_replayed(self, sim):
        if not sim.action_size:
            pytest.skip("has no actions")
        state = sim.initial_state(**self.start(sim, 2))
        policy = MLP(sim.observation_size, sim.action_size, hidden=8).to(sim.device, sim.dtype)
        closed = dl.rollout(sim, state, 30, policy=policy)
        for step in (0, 29):
            close(closed.actions[step], policy(sim.observe(closed[step])))
        self.assert_same(fields_of(closed[-1]), fields_of(dl.rollout(sim, state, 30, actions=closed.actions)[-1]))

    def test_gradients_do_not_change_the_trajectory(self, sim, given):
        state = sim.initial_state(**{name: given[name] for name in fields_of(sim.initial_state())})
        with torch.no_grad():
            plain = fields_of(dl.rollout(sim, state, self.steps, actions=given["actions"])[-1])
        tracked = self.outcome(sim, given)
        self.assert_same({name: tracked[name] for name in plain}, plain, 1e-9 if sim.device.type == "cuda" else 0)

    @pytest.mark.recompiles
    def test_single_precision_follows_double(self, sim, given):
        single = self.outcome(self.make(dtype=torch.float32, device=sim.device), given)
        assert {(value.dtype, value.device) for value in single.values()} == {(torch.float32, sim.device)}
        double = self.outcome(sim, given)
        for name in [name for name, value in double.items() if not (value.abs() > 1e-12).any()]:
            assert (single.pop(name).abs() < 1e-5).all(), name  # zero, but for rounding
            del double[name]
        self.assert_same({name: value.double() for name, value in single.items()}, double, self.single_tolerance)

    def test_moving_leaves_nothing_behind(self, sim, given):
        moved = self.make(dtype=torch.float32, device="cpu").to(sim.device, torch.float64)
        assert_nothing_stays_behind(moved, sim.dtype, sim.device)
        self.assert_same(self.outcome(moved, given), self.outcome(sim, given), self.single_tolerance)

    @pytest.mark.recompiles
    def test_autocast_changes_nothing(self, sim, given):
        expected = self.outcome(self.make(dtype=torch.float32, device=sim.device), given)
        with torch.autocast(sim.device.type):
            single = self.make(dtype=torch.float32, device=sim.device)
            found, state = self.outcome(single, given), single.initial_state(**self.start(sim, 2))
            seen = single.observe(state)
        self.assert_same(found, expected, self.single_tolerance if sim.device.type == "cuda" else 0)
        close(seen, single.observe(state), 1e-6)

    def test_what_inference_mode_made_has_gradients_later(self, sim, given):
        expected, fields = self.outcome(sim, given), {name: given[name] for name in fields_of(sim.initial_state())}
        with torch.inference_mode():
            built, copied = self.make(dtype=sim.dtype, device=sim.device), copy.deepcopy(sim)
            path = dl.rollout(built, built.initial_state(**fields), self.steps, actions=given["actions"])
        self.assert_same(fields_of(path[-1]), {name: expected[name] for name in fields})
        for simulator in (built, copied):
            self.assert_same(self.outcome(simulator, given), expected)

    def renderer(self, sim):
        """From a state to images."""
        return ParticleRenderer.of(sim, 24)

    @pytest.mark.parametrize("backend", BACKENDS)
    @pytest.mark.recompiles
    def test_policy_rollout_renderer_and_loss_compile_whole(self, sim, backend):
        fields, draw = (
            {name: f.to(sim.device).requires_grad_() for name, f in self.start(sim, 2).items()},
            self.renderer(sim),
        )
        sizes = sim.observation_size, sim.action_size
        policies = (
            [MLP(*sizes, hidden=8), torch.nn.Sequential(torch.nn.Linear(*sizes), torch.nn.Tanh())] if sizes[1] else []
        )
        policies = torch.nn.ModuleList(policies).to(sim.device, sim.dtype)

        def loss():
            path = dl.rollout(sim, sim.initial_state(**fields), 3)
            for policy, steps in zip(policies, (5, 2), strict=False):
                path = dl.rollout(sim, path[-1], steps, policy=policy, every=2)
            return ImageContract.loss(draw(path[-1])) + path.actions.sum()

        assert_compiles(loss, [*fields.values(), *policies.parameters()], backend)

    @pytest.mark.recompiles
    def test_its_ops_pass_opcheck(self, sim, given):
        state = sim.initial_state(**{name: given[name].requires_grad_() for name in fields_of(sim.initial_state())})
        assert_ops_are_well_formed(lambda: dl.rollout(sim, state, 3, actions=given["actions"][:3]))

    @pytest.mark.recompiles
    def test_torch_func_equals_autograd(self, sim, given):
        names, floats = fields_of(sim.initial_state()), {name: given[name] for name in given if name != "actions"}

        def end(values, actions):
            state = sim.initial_state(**{name: values[name] for name in names})
            parameters = {name: value for name, value in values.items() if name not in names}
            last = fields_of(dl.rollout(sim, state, 10, actions=actions, parameters=parameters)[-1])
            return torch.stack([field.sin().sum() for field in last.values()])

        def plain(actions):
            leaves = {name: value.clone().requires_grad_() for name, value in floats.items()}
            found = torch.autograd.grad(end(leaves, actions).sum(), list(leaves.values()), materialize_grads=True)
            return dict(zip(leaves, found, strict=True))

        plans = torch.stack([given["actions"][:10], given["actions"][10:20]])
        found = torch.func.vmap(torch.func.jacrev(end), in_dims=(None, 0))(floats, plans)
        for member, actions in enumerate(plans):
            self.assert_same({name: rows[member].sum(0) for name, rows in found.items()}, plain(actions))

    @pytest.mark.recompiles
    def test_linearise_equals_finite_differences(self, sim):
        actions = self.actions(sim, 2).to(sim.device)
        with torch.no_grad():
            state = dl.rollout(sim, sim.initial_state(**self.start(sim, 2)), 5, actions=actions[:5])[-1]
            by_state, by_action = dl.linearise(sim, state, actions[5])
        fields = {name: field for name, field in fields_of(state).items() if field.is_floating_point()}
        shifts, push = {name: torch.randn_like(field) for name, field in fields.items()}, torch.randn_like(actions[5])

        def flat(values):
            return torch.cat([values[name].reshape(2, -1) for name in fields], dim=1)

        def after(by):
            moved = state.replace(**{name: field + by * shifts[name] for name, field in fields.items()})
            return flat(fields_of(sim(moved, actions[5] + by * push)))

        predicted = by_state @ flat(shifts)[..., None] + by_action @ push[..., None]
        close(predicted[..., 0], (after(1e-8) - after(-1e-8)) / 2e-8, 1e-5)

    def test_an_empty_batch(self, sim):
        fields = {name: field.requires_grad_() for name, field in fields_of(sim.initial_state(batch=0)).items()}
        path = dl.rollout(sim, sim.initial_state(**fields), 3)
        assert sim.observe(path[-1]).shape == (0, sim.observation_size)
        sum(getattr(path, name).sum() for name in fields).backward()
        for name, field in fields.items():
            kept = getattr(path, name)
            assert (kept.shape, kept.dtype, kept.device) == ((4, *field.shape), sim.dtype, sim.device)
            assert field.grad.shape == field.shape

    def test_copies_behave_alike(self, sim, given):
        restored = self.make(dtype=sim.dtype, device=sim.device)
        for value in restored.state_dict().values():
            value.zero_()
        restored.load_state_dict(sim.state_dict())
        expected = self.outcome(sim, given)
        for twin in (pickle.loads(pickle.dumps(sim)), copy.deepcopy(sim), restored):
            self.assert_same(self.outcome(twin, given), expected)

    def test_a_run_sees_edits_made_since_the_last(self, sim, given):
        def last(simulator):
            state = simulator.initial_state(**{name: given[name] for name in fields_of(simulator.initial_state())})
            return fields_of(dl.rollout(simulator, state, 5, actions=given["actions"][:5])[-1])

        before, unused = last(sim), self.make(dtype=sim.dtype, device=sim.device)
        for simulator in (sim, unused):
            for value in simulator.parameter_values().values():
                if value.is_floating_point():
                    value.data.mul_(0.9)  # which no version counter notices
        after = last(sim)
        self.assert_same(after, last(unused))
        assert not all(map(torch.equal, before.values(), after.values()))

    @pytest.mark.parametrize("executor", ["fused", pytest.param("stepped", marks=pytest.mark.recompiles)])
    @pytest.mark.parametrize("poison", [torch.nan, torch.inf, -1e30])
    def test_a_nan_or_blow_up_names_its_place(self, sim, executor, poison):
        for name in fields_of(sim.initial_state()):
            state = sim.initial_state(**self.start(sim, 2)).replace(clock=7)
            getattr(state, name)[1].view(-1)[-1] = poison
            with pytest.raises(dl.SimulationError, match=f"step 7: '{name}' .* environment 1") as caught:
                dl.rollout(sim, state, 5, executor=executor)
            assert (caught.value.step, caught.value.environment, caught.value.field) == (7, 1, name)

    @pytest.mark.recompiles
    def test_no_state_indexes_out_of_range(self, device, monkeypatch):
        """A state is checked only after the stages have run on it."""
        guard_all_indices(monkeypatch)
        sim = self.make(dtype=torch.float32, device=device)
        start, actions = sim.initial_state(**self.start(sim, 2)), self.actions(sim, 2)[:3].to(sim.device, sim.dtype)
        assert len(dl.rollout(sim, start, 3, actions=actions)) == 4
        for name, field in fields_of(start).items():
            for wrong in poisoned(field):
                with contextlib.suppress(dl.SimulationError, RangeError):
                    dl.rollout(sim, start.replace(**{name: wrong}), 3, actions=actions)
        for wrong in poisoned(actions):
            with contextlib.suppress(dl.SimulationError, RangeError):
                dl.rollout(sim, start, 3, actions=wrong)
