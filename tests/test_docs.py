import re
from pathlib import Path

import pytest

from difflab.simulators import MPM, MassSpring, RigidBodies
from tests.helpers import run_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
QUICK = "index.md", "rollout.md"  # each page starts a process, and compiles kernels of its own


def snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name not in QUICK))
        for page in PAGES
        if snippets(page, "python")
    ],
)
def test_a_pages_snippets_run_as_one_program(page, tmp_path):
    program = "\n".join(snippets(page, "python"))
    if "import myo_sim" in program:  # it pins another MuJoCo, so no extra can install it
        pytest.importorskip("myo_sim")
    run_program(tmp_path, program)


@pytest.mark.parametrize("scene", snippets(ROOT / "docs" / "scenes.md", "toml"), ids=lambda scene: str(len(scene)))
def test_the_scenes_load(scene, tmp_path):
    (tmp_path / "scene.toml").write_text(scene)
    kind = next(kind for kind in (MassSpring, RigidBodies, MPM) if f'"{kind._scene_type.kind}"' in scene)
    assert kind.from_scene(tmp_path / "scene.toml").action_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tutorial_is_under_100_lines():
    assert "\n".join(snippets(ROOT / "docs" / "tutorial.md", "python")).count("\n") < 100


def test_the_media_take_under_10_mb():
    assert sum(path.stat().st_size for path in (ROOT / "docs").rglob("*")) < 10e6


def test_the_compilers_page_shows_what_its_snippets_print(tmp_path):
    page = ROOT / "docs" / "compiler.md"
    printed = run_program(tmp_path, "\n".join(snippets(page, "python")))
    assert [shown in printed for shown in snippets(page, "text")] == [True] * 3
