"""`dl.least_squares`: its values against closed forms, and its errors against many fits with a known truth."""

import math

import numpy as np
import pytest
import torch
from scipy import signal, stats

import difflab as dl
from difflab.estimation.jackknife import standard_errors
from tests.engine.chain import chain
from tests.helpers import close

DOUBLE = {"dtype": torch.float64}
TIME = torch.linspace(0, 3, 200, **DOUBLE)[:, None]


def swings(values, recordings=6):
    return (-values["damping"] * TIME).exp() * (values["rate"] * TIME + torch.arange(recordings)).sin()


def noise(kind, recordings, generator):
    """(time, recordings), of a size of about 1."""
    white = generator.normal(size=(2 * len(TIME), recordings))
    coloured = {
        "white": lambda: white,
        "smooth": lambda: signal.lfilter([0.3], [1, -0.95], white, axis=0),
        "drifting": lambda: white.cumsum(0) / 17,
        "uneven": lambda: signal.lfilter([0.3], [1, -0.95], white, axis=0) * np.geomspace(0.3, 3, recordings),
    }
    return torch.tensor(coloured[kind]()[len(TIME) :])


@pytest.mark.parametrize(
    ("kind", "recordings", "widest"),
    [("white", 20, 1.3), ("drifting", 20, 1.3), ("uneven", 12, 1.6), ("smooth", 3, 3.5), ("smooth", 1, 2.5)],
)
def test_two_errors_hold_the_truth_under_correlated_noise(kind, recordings, widest):
    def model(vector):
        return swings({"damping": vector[0], "rate": vector[1]}, recordings)[..., None]

    jacobian, generator = torch.func.jacfwd(model)(torch.tensor([0.4, 6.0], **DOUBLE)), np.random.default_rng(0)
    inverse, misses, errors, textbook = torch.linalg.pinv(jacobian.flatten(0, 2)), [], [], []
    for _ in range(150):
        recorded = noise(kind, recordings, generator)[..., None]
        misses.append(inverse @ recorded.flatten())
        residuals = jacobian @ misses[-1] - recorded
        errors.append(standard_errors(residuals, jacobian, torch.eye(2, **DOUBLE), 1e-6))
        textbook.append(residuals.std() * inverse.norm(dim=1))
    misses, errors, textbook = map(torch.stack, (misses, errors, textbook))
    assert (misses.abs() < 2 * errors).double().mean() > 0.92
    assert (errors.median(0).values < widest * misses.std(0)).all()
    assert kind in ("white", "drifting") or (misses.abs() < 2 * textbook).double().mean() < 0.8


def test_the_error_of_a_mean_is_students():
    recorded = noise("drifting", 7, np.random.default_rng(0))
    fit = dl.least_squares(lambda values: values["mean"] - recorded, {"mean": 0})
    jackknife = recorded.mean(0).std() / 6**0.5
    close(fit.values["mean"], recorded.mean(), 1e-6)
    close(fit.errors["mean"], jackknife * stats.t(6).ppf(0.975) / stats.norm.ppf(0.975), 1e-6)


@pytest.mark.parametrize("truth", [0.0, 0.002])
def test_errors_hold_the_truth_at_a_bound_and_near_it(truth):
    generator, true, holds, bounded = np.random.default_rng(0), {"damping": truth, "rate": 6.0}, [], 0
    for _ in range(30):
        recorded = swings(true) + 0.1 * noise("smooth", 6, generator)

        def residuals(values, recorded=recorded):
            assert values["damping"] >= 0
            return swings(values) - recorded

        fit = dl.least_squares(residuals, {"damping": 0.1, "rate": 5.8}, bounds={"damping": (0, math.inf)})
        holds += [abs(fit.values[name] - true[name]) < 2 * fit.errors[name] < 0.2 for name in true]
        bounded += fit.values["damping"] < 1e-4
    assert bounded >= 5
    assert np.mean(holds) > 0.92


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_is_not_determined_has_an_infinite_error_and_stays_near_its_guess(dtype):
    recorded = swings({"damping": 0.4, "rate": 6.0}) + 0.02 * noise("smooth", 6, np.random.default_rng(0))

    def ratio(values):
        return {"rate": values["stiffness"] / values["mass"]}

    def residuals(values):
        return (swings(values | ratio(values)) - recorded).to(dtype)

    guess = {"damping": 0.2, "stiffness": 11.0, "mass": 2.0, "unused": 3.0}
    fit = dl.least_squares(residuals, {name: torch.tensor(value, dtype=dtype) for name, value in guess.items()})
    plain = dl.least_squares(lambda values: swings(values) - recorded, {"damping": 0.2, "rate": 5.5})
    assert [name for name, error in fit.errors.items() if error.isinf()] == ["stiffness", "mass", "unused"]
    assert (fit.values["mass"], fit.values["unused"]) == (pytest.approx(2, rel=0.2), pytest.approx(3))
    assert fit.errors["damping"] == pytest.approx(float(plain.errors["damping"]), rel=0.01)
    assert fit.errors_of(ratio)["rate"] == pytest.approx(float(plain.errors["rate"]), rel=0.01)


def test_the_error_of_an_unfinished_fit_is_how_far_it_has_to_go():
    recorded = swings({"damping": 0.4, "rate": 6.0})
    fit = dl.least_squares(lambda values: swings(values) - recorded, {"damping": 0.401, "rate": 5.998}, iterations=0)
    assert not fit.has_converged
    assert list(fit.errors.values()) == pytest.approx([0.001, 0.002], rel=0.02)


def test_a_derivative_that_is_steeper_than_the_trend_does_not_narrow_the_error():
    recorded = noise("smooth", 8, np.random.default_rng(0))
    recorded -= recorded.mean()

    def error(ripple):
        fit = dl.least_squares(lambda v: v["x"] + ripple * (1e5 * v["x"]).sin() - recorded, {"x": 0}, iterations=0)
        return float(fit.errors["x"])

    assert error(4e-5) == pytest.approx(error(0), rel=0.02)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("guess", [0.0, 1e-12, 0.3])
def test_units_and_a_guess_on_a_bound_change_nothing(unit, guess):
    recorded = swings({"damping": 0.4, "rate": 6.0})

    def residuals(values):
        return unit * (swings(values | {"damping": values["damping"] / unit}) - recorded)

    fit = dl.least_squares(residuals, {"damping": guess * unit, "rate": 5.8}, bounds={"damping": (0, math.inf)})
    assert fit.has_converged
    assert fit.values["damping"] / unit == pytest.approx(0.4, rel=1e-5)


def test_unknowns_of_each_recording_share_their_tangents():
    recorded = swings({"damping": 0.4, "rate": 6.0}) + 0.02 * noise("smooth", 6, np.random.default_rng(0))

    def residuals(values):
        return swings(values) * values["each"][:, 0] + values["each"][:, 1] - recorded

    guess = {"damping": 0.3, "each": torch.ones(6, 2, **DOUBLE), "rate": 5.9}
    shared, dense = (dl.least_squares(residuals, guess, per_recording=names) for names in (["each"], []))
    torch.testing.assert_close((shared.values, shared.errors), (dense.values, dense.errors))
    assert (shared.errors["each"] < 0.05).all()
    with pytest.raises(ValueError, match="changes the residuals of other recordings"):
        dl.least_squares(lambda values: residuals(values).roll(1, 1), guess, per_recording=["each"])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_simulators_parameter_is_found(mode, device):
    sim = chain(device=device, **DOUBLE)

    def motion(values):
        return dl.rollout(sim, start, 30, parameters=values).x

    with mode():
        start = sim.initial_state(v=torch.randn_like(sim.initial_state(3).v))
        recorded = motion({"stiffness": 80.0})
        fit = dl.least_squares(lambda values: motion(values) - recorded, {"stiffness": 100.0})
    assert fit.values["stiffness"] == pytest.approx(80, rel=1e-6)
    assert fit.errors["stiffness"] < 1e-4


def test_a_step_that_diverges_is_shortened():
    tried = []

    def residuals(values):
        if values["x"] > 2.1:
            tried.append(values["x"])
            raise dl.SimulationError("It blew up.")
        return (values["x"] ** 4 - 16).expand(10)

    assert dl.least_squares(residuals, {"x": 1.0}, first_step=9).values["x"] == pytest.approx(2)
    assert tried
    with pytest.raises(dl.SimulationError):
        dl.least_squares(residuals, {"x": 3.0})


@pytest.mark.parametrize("residuals", [lambda x: x - TIME.new_ones(9), lambda x: TIME, lambda x: (x - 2)[None]])
def test_a_perfect_guess_no_effect_and_one_sample_give_no_nan(residuals):
    fit = dl.least_squares(lambda values: residuals(values["x"]), {"x": 1.0})
    assert fit.values["x"].isfinite()
    assert fit.errors["x"] == (0 if len(residuals(fit.values["x"])) == 9 else math.inf)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"guess": torch.ones(2)}, "guess must be a dict"),
        ({"guess": {"x": math.nan}}, "guess for 'x' must hold finite"),
        ({"bounds": {"y": (0, 1)}}, "Unknown name 'y'"),
        ({"bounds": {"x": (2, 3)}}, "must rise, and hold its guess"),
        ({"bounds": {"x": 0}}, r"must be \(low, high\)"),
        ({"per_recording": ["x"]}, "its first axis must be the residuals' second"),
        ({"residuals": lambda values: values["x"] ** 2}, "not a loss"),
        ({"residuals": lambda values: [values["x"]]}, "tensor of floats, not list"),
        ({"residuals": lambda values: values["x"] / TIME}, "not finite at the guess"),
        ({"residuals": lambda values: (values["x"] - 1).sqrt() + TIME}, "derivative of the residuals is not finite"),
        ({"first_step": 0}, "first_step must be"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dl.least_squares(**{"residuals": lambda values: values["x"] - TIME, "guess": {"x": 1.0}} | changes)
