import contextlib
import io
import itertools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import pytest
import torch

from benchmarks import reproduction
from difflab import cli
from difflab.examples import CAT
from difflab.examples.wave import Wave
from difflab.experiments import run_folder
from tests.helpers import run_program

SMALL = "--size", 32, "--steps", 20, "--iterations", 6


def test_listing_imports_nothing_heavy(tmp_path):
    source = """
        import sys
        from difflab import cli
        cli.main(["list"])
        assert not {"torch", "taichi", "numpy"} & sys.modules.keys()
    """
    assert "water-attack      Find ripples" in run_program(tmp_path, source)


@pytest.mark.parametrize("example", cli.examples())
def test_every_example_has_help(example, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", example, "--help"])
    assert "--no-video" in capsys.readouterr().out


def test_a_run_folder_has_its_files_and_a_missed_target_is_no_error(run, capsys):
    result = run("wave", *SMALL, out="-é: a b")
    assert {"format", "example", "config", "initial_loss", "final_loss", "seconds", "metrics"} <= result.keys()
    assert (result["example"], result["iterations"], result["config"]["size"]) == ("wave", 6, 32)
    assert "Target missed" in capsys.readouterr().out
    for name in ("loss.png", "before_after.png", "video.mp4"):
        assert imageio.imread(result["folder"] / name, index=0).std() > 10


@pytest.mark.slow
def test_an_example_runs_as_a_script_and_never_overwrites(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "wave.py"
    (tmp_path / "runs" / "wave-1").mkdir(parents=True)
    subprocess.run([sys.executable, script, *map(str, SMALL)], cwd=tmp_path, check=True)
    assert (tmp_path / "runs" / "wave-2" / "video.mp4").exists()
    with pytest.raises(SystemExit, match="already holds a run"):
        cli.main(["run", "wave", "--out", str(tmp_path / "runs" / "wave-2")])


def test_a_folder_in_use_is_refused(run, tmp_path):
    with run_folder.created(tmp_path / "run", "wave", {}, {}, ()), pytest.raises(SystemExit, match="Another run"):
        run("wave")


def test_ctrl_c_keeps_the_best_and_resume_finishes_without_the_original_input(run, tmp_path, monkeypatch):
    picture = tmp_path / "mine.png"
    picture.write_bytes(CAT.read_bytes())
    whole = run("wave", *SMALL, "--picture", picture, "--no-video", out="whole")
    calls = iter(range(100))

    def interrupt(self):
        if next(calls) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Wave, "is_solved", interrupt)
        with pytest.raises(SystemExit, match="130"):
            run("wave", *SMALL, "--picture", picture, "--no-video")
    folder = tmp_path / "run"
    stopped = json.loads((folder / "result.json").read_text())
    assert (stopped["ending"], stopped["final_loss"]) == ("interrupted", min(whole["losses"][:3]))
    picture.unlink()
    cli.main(["resume", str(folder)])
    assert json.loads((folder / "result.json").read_text())["losses"] == whole["losses"]
    cli.main(["replay", str(folder)])
    assert (folder / "video.mp4").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["water-attack", "--photo", "missing.jpg"], "no photo at missing.jpg. Check the path"),
        (["water-attack", "--photo", __file__], "Cannot read the photo .* Save it again"),
        (["water-attack", "--model", "resnet19"], "Unknown model 'resnet19'. The nearest"),
        (["water-attack", "--courant", "0.8"], "the limit is 0.707 .* Lower courant"),
        (["mass-spring", "--scene", "runner"], "no scene 'runner'. Give a TOML file, or one of: crawler"),
        (["billiards", "--cue", "0.5", "0.5"], "touches the rack. Move it"),
        (["wave", "--iterations", "-1"], "at least 0"),
        (["wave", "--seed", str(2**64)], "--seed must be at most"),
        (["electric", "--hidden", "1000000000"], "number of weights must be at most"),
        (["mass-spring", "--batch", "1000000000"], "batch of 1,000,000,000, must be at most"),
        (["water-paddles", "--paddles", "1000000000"], "paddles must be at most 65,536"),
        (["water-attack", "--model", "my/model"], "holds no timm model. Name a folder"),
        (["wave", "--device", "tpu"], "Use 'cpu' or 'cuda'"),
        (["waves"], "Unknown example 'waves'. Choose from"),
        pytest.param(
            ["wave", "--device", "cuda"],
            "needs an NVIDIA GPU.* Use device 'cpu'",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_no_run(run, tmp_path, words, message):
    with pytest.raises(SystemExit, match=f"^difflab: [^\n]*{message}[^\n]*$"):
        run(*words)
    assert not (tmp_path / "run").exists()


def test_an_unwritable_folder_gives_one_line(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"Cannot write to .*--out"):
        run("wave", out="file/run")


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on a file's size")
def test_a_full_disk_gives_one_line_and_loses_no_run(run, tmp_path, monkeypatch):
    import resource

    def fill_up(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, room[1]))
        return False

    whole, room = run("wave", *SMALL, out="whole"), resource.getrlimit(resource.RLIMIT_FSIZE)
    folder, calls = tmp_path / "run", itertools.count()
    try:
        with monkeypatch.context() as patch, contextlib.redirect_stderr(io.StringIO()):
            patch.setattr(Wave, "is_solved", lambda _: next(calls) == 3 and fill_up())
            with pytest.raises(SystemExit, match=r"Cannot write .*checkpoint.* has room"):
                run("wave", *SMALL)
        with pytest.raises(SystemExit, match=r"^difflab: Cannot write .*video.mp4.* has room"):
            cli.main(["replay", str(whole["folder"])])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, room)
    assert imageio.imread(whole["folder"] / "video.mp4", index=0).std() > 10
    cli.main(["resume", str(folder)])
    assert json.loads((folder / "result.json").read_text())["losses"] == whole["losses"]
    assert not list(tmp_path.rglob(".partial*"))


def test_the_reproduction_page_shows_a_runs_figure_and_picture(run, tmp_path):
    result = run("wave", *SMALL, out="wave")
    reproduction.main(("wave",), tmp_path, tmp_path / "page")
    page = (tmp_path / "page" / "index.md").read_text(encoding="utf-8")
    assert result["verdict"] in page
    assert "| **Missed** | 6 |" in page
    assert all(imageio.imread(tmp_path / "page" / name).std() > 10 for name in re.findall(r"\((wave\..*?)\)", page))


@pytest.mark.slow
def test_no_network_gives_one_line(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unanswered.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "*",
        }
        command = [sys.executable, "-m", "difflab", "run", "water-attack"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | hub, capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "Check the network" in line
