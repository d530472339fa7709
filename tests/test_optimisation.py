import pytest
import torch
from torch import nn

import difflab as dl
from difflab import storage
from difflab.optimisation import Optimisation
from difflab.simulators import MPM, Electric


def bowl(kind=torch.optim.SGD, rate=0.1, trouble=None, noise=0.0, **keywords):
    """Descends (w - 1)^2 from 0. `trouble` replaces the loss on its fifth evaluation."""
    module, calls = nn.ParameterDict({"w": torch.zeros(())}), iter(range(10**6))

    def objective(generator):
        loss = (module.w - 1 + noise * (torch.randn((), generator=generator) + torch.randn(()))) ** 2
        return trouble(loss) if trouble and next(calls) == 4 else loss

    return module, Optimisation(module, objective, kind(module.parameters(), rate), **{"iterations": 10, **keywords})


def raises(error):
    def trouble(loss):
        raise error

    return trouble


def test_the_last_step_is_evaluated_too():
    module, optimisation = bowl()
    optimisation.run()
    assert optimisation.losses == pytest.approx([0.64**n for n in range(11)], rel=1e-5)
    assert (optimisation.steps, optimisation.ending, module.w.item()) == (10, "finished", pytest.approx(1 - 0.8**10))


@pytest.mark.parametrize(
    ("trouble", "ending"),
    [
        (raises(KeyboardInterrupt), "interrupted"),
        (raises(dl.SimulationError("blew up")), "diverged"),
        (lambda loss: loss * torch.nan, "diverged"),
        (lambda loss: (0 * loss).sqrt(), "diverged"),
    ],
)
def test_trouble_keeps_the_best_so_far(trouble, ending):
    module, optimisation = bowl(trouble=trouble)
    optimisation.run()
    assert (optimisation.ending, module.w.item()) == (ending, pytest.approx(1 - 0.8**3))


@pytest.mark.parametrize("error", [ValueError("my own slip"), TypeError("my own slip")])
def test_a_mistake_is_no_divergence(error):
    _, optimisation = bowl(trouble=raises(error))
    with pytest.raises(type(error), match="my own slip"):
        optimisation.run()
    assert optimisation.ending is None


def sliding(check, iterations=10, after_step=lambda w: None):
    """Pushes w down from 0.35 by 0.1 a step. `check` gets it, and the number of the iteration."""
    module = nn.ParameterDict({"w": torch.tensor(0.35)})

    def objective(generator):
        check(module.w, len(optimisation.losses))
        return module.w * 1

    optimisation = Optimisation(module, objective, torch.optim.SGD(module.parameters(), 0.1), iterations=iterations)
    optimisation.run(after_step=lambda: after_step(module.w))
    return module.w.item(), optimisation


def with_mass(mass):
    return Electric().parameter_values({"mass": mass})


@pytest.mark.parametrize("iterations", [4, 10])  # the last is evaluated without a gradient
@pytest.mark.parametrize(
    "check",
    [
        lambda w, _: with_mass(2 * w),
        lambda w, _: Electric(mass=w),
        lambda w, _: Electric.from_scene("ring", mass=w),
        lambda w, _: MPM([[0.5, w.item()]]),
    ],
)
def test_a_learned_value_that_leaves_its_range_has_diverged(check, iterations):
    w, optimisation = sliding(check, iterations)
    assert (optimisation.ending, w) == ("diverged", pytest.approx(0.05))
    assert "-0." in optimisation.cause


def test_so_has_one_that_is_first_tried_between_iterations():
    assert sliding(lambda *_: None, after_step=with_mass)[1].ending == "diverged"


@pytest.mark.parametrize("mass", [lambda w, n: 1.5 - n, lambda w, n: w if n < 2 else [[w, w]], lambda w, n: -w])
def test_a_bad_value_that_training_did_not_cause_is_raised(mass):
    with pytest.raises(ValueError, match="mass"):
        sliding(lambda w, iteration: with_mass(mass(w, iteration)))


def test_a_run_that_gets_worse_keeps_its_start():
    module, optimisation = bowl(rate=1.5)
    optimisation.run()
    assert (module.w.item(), optimisation.best_loss) == (0, 1)


def test_clipping_and_lbfgs():
    module, optimisation = bowl(clip=0.5, iterations=2)
    optimisation.run()
    assert module.w.item() == pytest.approx(0.1, rel=1e-4)
    module, optimisation = bowl(torch.optim.LBFGS, rate=1, iterations=1)
    optimisation.run()
    assert module.w.item() == pytest.approx(1)


def test_a_stored_run_goes_on_exactly(tmp_path):
    def make():
        return bowl(torch.optim.Adam, noise=0.3, decay=0.1, is_noisy=True)

    def store():
        if len(whole.losses) == 4:
            storage.save_tree(tmp_path / "a", "checkpoint", 1, whole.state_dict())

    (expected, whole), (module, resumed), random_state = make(), make(), torch.get_rng_state()
    whole.run(after_step=store)
    resumed.load_state_dict(storage.load_tree(tmp_path / "a", "checkpoint", 1))
    resumed.run()
    assert (resumed.losses, module.w.item()) == (whole.losses, expected.w.item())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_weight_that_only_the_optimiser_knows_is_stored_and_put_back_to_its_best():
    def built():
        module, outside = nn.ParameterDict({"w": torch.zeros(())}), torch.zeros((), requires_grad=True)
        optimiser = torch.optim.Adam([module.w, outside], 1.0)
        return outside, Optimisation(module, lambda _: module.w**2 + (outside - 2) ** 2, optimiser, iterations=5)

    (outside, first), (restored, second) = built(), built()
    first.run(progress=False)
    assert first.losses[-1] > 0.5 > first.best_loss == pytest.approx((outside.item() - 2) ** 2)
    second.load_state_dict(first.state_dict())
    second.run(progress=False)
    assert restored == outside


def test_a_damaged_foreign_or_newer_file_is_refused(tmp_path):
    storage.save_tree(tmp_path / "a", "checkpoint", 2, {"w": torch.ones(100)})
    with pytest.raises(ValueError, match="Upgrade difflab"):
        storage.load_tree(tmp_path / "a", "checkpoint", 1)
    with pytest.raises(ValueError, match="not a difflab policy"):
        storage.load_tree(tmp_path / "a", "policy", 2)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut short"):
        storage.load_tree(tmp_path / "a", "checkpoint", 2)
