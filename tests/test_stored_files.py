"""What users stored with any format version still opens whole. The files in `data/format-N` never change."""

import functools
import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import difflab as dl
from difflab import cli, storage
from difflab.controllers import load_policy, saving
from difflab.experiments import run_folder
from difflab.program.state import fields_of
from difflab.simulators import MPM, Electric, MassSpring, RigidBodies, scene_files
from difflab.vision import WaterRenderer
from tests import second_release, stored_objects
from tests.helpers import close

NEWEST = max(run_folder.FORMAT, saving.FORMAT, scene_files.FORMAT)
KINDS = {"springs": MassSpring, "bodies": RigidBodies, "electric": Electric, "mpm": MPM}


@pytest.fixture(params=range(1, NEWEST + 1))
def stored(request, tmp_path):
    """A scene of each kind with the `state_dict` that it gave, and a run stopped after 3 of its 8 iterations."""
    return shutil.copytree(Path(__file__).parent / "data" / f"format-{request.param}", tmp_path / "copy é")


@pytest.mark.parametrize("name", KINDS)
def test_a_scene_gives_the_same_simulator_which_loads_its_old_state_dict(stored, name):
    sim, then = (
        KINDS[name].from_scene(stored / f"{name}.toml"),
        safetensors.torch.load_file(stored / f"{name}.safetensors"),
    )
    torch.testing.assert_close({key: sim.state_dict()[key] for key in then}, then)
    sim.load_state_dict(then)


def unpickled(stored):
    return pickle.loads(gzip.decompress((stored / "modules.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", ["springs", "bodies", "balls", "electric", "mpm", "smoke", "water"])
def test_a_pickled_simulator_and_its_policy_run_as_they_did(stored, name):
    sim, policy, start, end = unpickled(stored)["simulators"][name]
    with torch.no_grad():
        found = dl.rollout(sim, start, 30, policy=policy, every=30)[-1]
    torch.testing.assert_close(fields_of(found), fields_of(end), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["own", "springs", "bodies", "balls", "electric", "mpm", "smoke", "water"])
def test_what_torch_saved_rolls_out_as_a_simulator_built_anew(stored, name):
    with gzip.open(stored / "saved.pt.gz") as file:
        then, anew = torch.load(file, weights_only=False)[name], stored_objects.simulators()[name]
    sim, path = then["sim"], then["path"]
    torch.testing.assert_close(anew.state_dict(), then["state_dict"])
    anew.load_state_dict(then["state_dict"])
    assert (path.steps.tolist(), path[-1].clock, sim.observation_size) == ([0, 6, 12], 12, anew.observation_size)
    with torch.no_grad():
        runs = [
            dl.rollout(one, path[0], stored_objects.STEPS, policy=then["gait"], every=6)
            for one in (anew, sim, pickle.loads(pickle.dumps(sim)))
        ]
    for run in runs:
        torch.testing.assert_close(fields_of(run[-1]), fields_of(runs[0][-1]), rtol=0, atol=0)
        torch.testing.assert_close(run.actions, path.actions, rtol=1e-4, atol=1e-5)
        if name == "mpm":  # which starts inside an obstacle. The release left it there, and now it is eased out.
            assert (run.x - path.x).abs().max() < 0.2 / sim.grid
        elif name == "smoke":  # whose density the release sampled, which kept no mass. Its lift acts on the flow.
            close(run.density[-1].mean(), 0.1 * stored_objects.STEPS, 1e-5)
            assert (run.velocity - path.velocity).norm() < 0.2 * path.velocity.norm()
        else:
            torch.testing.assert_close(fields_of(run[-1]), fields_of(path[-1]), rtol=1e-4, atol=1e-5)


def test_a_subclass_that_sets_its_own_state_is_migrated_too(stored, monkeypatch):
    monkeypatch.setattr(dl.Simulator, "__setstate__", lambda sim, state: vars(sim).update(state), raising=False)
    for name in ("smoke", "springs"):
        test_a_pickled_simulator_and_its_policy_run_as_they_did(stored, name)


@functools.cache
def of_second_release():
    with gzip.open(Path(__file__).parent / "data" / "second-release.pt.gz") as file:
        return torch.load(file, weights_only=False)


SECOND_MODULES = [
    *("crowd", "decay", "springs", "bodies", "balls", "electric", "mpm", "smoke", "fluid", "water", "robot"),
    *("hoarding crowd", "hoarding water", "op"),
    *("restarted", "water renderer", "particle renderer", "volume renderer", "morphology"),
]


def results_of_mended_fluid(name, folder):
    """Those of one built anew. They are near the release's, whose smoke was sampled and whose solids dragged more."""
    then, anew = of_second_release(), second_release.simulators(folder)[name].double()
    function, (sim, *given) = then["saved"][name]
    anew.load_state_dict(sim.state_dict())
    (fields, gradients), (old_fields, old_gradients) = function(anew, *given), then["results"][name]
    for found, old in zip([fields["velocity"], *gradients], [old_fields["velocity"], *old_gradients], strict=True):
        assert (found - old).norm() < {"smoke": 0.05, "fluid": 0.001}[name] * old.norm()
    close(fields["density"].sum(), old_fields["density"].sum(), 1e-9)
    return fields, gradients


def water_renderer_anew(old):
    """Its optics have changed, so it must draw as one with today's defaults and its floor."""
    return WaterRenderer(old.floor)


@pytest.mark.parametrize("name", [*SECOND_MODULES, "trajectory", "trainer", "actor-critic", "env", "vector env"])
def test_what_the_second_release_pickled_gives_its_results(name, tmp_path):
    then = of_second_release()
    expected = results_of_mended_fluid(name, tmp_path) if name in ("smoke", "fluid") else then["results"][name]
    if name == "water renderer":
        draw, (renderer, height) = then["saved"][name]
        expected = draw(water_renderer_anew(renderer), height)
    cases = [pickle.loads(then["pickles"][name]), *([then["saved"][name]] if name in SECOND_MODULES else [])]
    cases.append(pickle.loads(pickle.dumps(cases[0])))
    for function, given in cases:
        torch.testing.assert_close(function(*given), expected)
    if name in SECOND_MODULES:  # which running leaves as they were
        function, given = pickle.loads(pickle.dumps(cases[0]))
        torch.testing.assert_close(function(*given), expected)


def test_the_second_releases_state_dicts_load_into_simulators_built_anew(tmp_path):
    for name, sim in second_release.simulators(tmp_path).items():
        sim.double().load_state_dict(of_second_release()["saved"][name][1][0].state_dict())


def test_a_pickled_renderer_draws_what_it_did(stored):
    for renderer, scene, image in unpickled(stored)["renderers"]:
        close(renderer(scene), water_renderer_anew(renderer)(scene) if isinstance(renderer, WaterRenderer) else image)


@pytest.mark.parametrize(("stored_sky", "sky"), [((1.5, 3, 4.5), (0.45, 0.9, 1.35)), ((1, 2, 3), (1, 2, 3))])
def test_a_water_renderers_state_dict_without_a_camera_looks_straight_down(stored_sky, sky):
    stored = WaterRenderer(torch.rand(3, 4, 4), depth=9.0, sky=stored_sky).state_dict()
    for name in ("pixel_size", "tilt", "distance", "exposure"):
        del stored[name]
    renderer = WaterRenderer(torch.zeros(3, 4, 4), tilt=(0.1, 0), exposure=2.0)
    renderer.load_state_dict(stored)
    torch.testing.assert_close(renderer.state_dict(), WaterRenderer(stored["floor"], depth=9.0, sky=sky).state_dict())


def test_a_policy_acts_as_it_did(stored):
    expected = json.loads((stored / "expected.json").read_text())
    close(load_policy(stored / "run")(torch.tensor(expected["observation"])), expected["action"], 1e-5)


def test_a_stopped_run_replays_and_finishes_as_it_would_have(stored):
    for command in ("replay", "resume"):
        cli.main([command, str(stored / "run")])
    result, expected = (json.loads((stored / name).read_text()) for name in ("run/result.json", "expected.json"))
    assert result["losses"][:3] == expected["losses"][:3]
    assert result["losses"] == pytest.approx(expected["losses"], rel=1e-3)
    assert (stored / "run" / "video.mp4").stat().st_size


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 99', "has format 99.* Upgrade difflab"),
        ('"hidden": 4', '"hidden": 5', "do not fit this run"),
    ],
)
def test_a_newer_or_edited_run_is_refused_and_left_as_it_is(stored, old, new, message):
    settings, checkpoint = stored / "run" / "run.json", (stored / "run" / "checkpoint.safetensors").read_bytes()
    settings.write_text(settings.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        cli.main(["resume", str(stored / "run")])
    assert (stored / "run" / "checkpoint.safetensors").read_bytes() == checkpoint


def test_a_newer_checkpoint_is_refused(stored):
    storage.save_tree(stored / "run" / "checkpoint.safetensors", "checkpoint", NEWEST + 1, {})
    with pytest.raises(SystemExit, match="Upgrade difflab"):
        cli.main(["resume", str(stored / "run")])
