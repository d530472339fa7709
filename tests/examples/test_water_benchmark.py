import csv
import json
import os

import pytest
import timm
import torch
from PIL import Image

from difflab import cli
from difflab.examples import CAT, water_benchmark
from difflab.experiments.survey import Ledger
from difflab.vision import Classifier

NAMES = ["=SUM(A1).png", "sub/é;=1.jpg", os.fsdecode(b"caf\xe9.png")]


@pytest.fixture
def words(tmp_path, monkeypatch):
    for seed, name in enumerate(["model", "other $\\x$"]):
        torch.manual_seed(seed)
        model = timm.create_model("test_resnet", num_classes=4)
        model.fc.weight.data *= 3000
        model.fc.bias.data = -Classifier(model)(torch.rand(8, 3, 32, 32)).mean(0).detach()
        labels = {"label_names": ["-ant", "@bee", "+cow", "dog"]}
        timm.models._hub.save_for_hf(model, tmp_path / name, labels, safe_serialization=True)
    (tmp_path / "photos/sub").mkdir(parents=True)
    for turn, name in enumerate(NAMES):
        Image.open(CAT).convert("RGB").rotate(90 * turn).save(tmp_path / "photos" / name)
    for name in ("@broken.jpg", ".DS_Store"):
        (tmp_path / "photos" / name).write_bytes(b"\xff\xd8\xff no photo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(water_benchmark, "_BATCH", 2)
    options = "--model", "model", "--unseen-model", "other $\\x$", "--size", "32", "--iterations", "3"
    return ["run", "water-benchmark", "photos", *options, "--slopes", "0.4", "0.001"]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("target", ["none", pytest.param("random", marks=pytest.mark.slow)])
def test_it_reports_every_photo_and_goes_on_after_a_kill(words, tmp_path, monkeypatch, capsys, target):
    words += ["--target", target]
    cli.main([*words, "--out", "photos/whole"])
    whole, stopped, add = tmp_path / "photos/whole", tmp_path / "stopped", Ledger.add
    rows, metrics = table(whole / "results.csv"), json.loads((whole / "result.json").read_text())["metrics"]
    assert [row["photo"] for row in rows[::2]] == ["'=SUM(A1).png", "caf\\udce9.png", "sub/é;=1.jpg"]
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))]
    assert [row["file"] for row in table(whole / "unreadable.csv")] == ["'@broken.jpg"]
    assert "@broken.jpg" in capsys.readouterr().out
    assert metrics["fooled"] == [sum(int(row["fooled"]) for row in rows[k::2]) / 3 for k in range(2)]
    assert Image.open(whole / "success.png").size > (100, 100)
    for row in rows:
        seen = (judge := Classifier("model")).class_name(int(judge.judge(Image.open(whole / row["image"])).argmax()))
        assert seen == row["class"].lstrip("'")
        assert row["class"] not in (row["photo_class"], row["flat_water_class"]) or row["fooled"] == "0"
        assert float(row["max_slope"]) <= float(row["slope_limit"])

    def die_while_writing(self, found):
        add(self, found)
        with (stopped / "progress.jsonl").open("a") as file:
            file.write('{"format": 1, "rows": [{"pho')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "add", die_while_writing)
        for _ in range(2):  # the same command goes on too
            with pytest.raises(SystemExit, match="130"):
                cli.main([*words, "--out", "stopped"])
    assert len(Ledger(stopped).rows) == 2
    with pytest.raises(SystemExit, match="already holds a run"):
        cli.main([*words, "--out", "stopped", "--seed", "1"])
    monkeypatch.chdir(stopped)
    cli.main(["resume", "."])
    assert table(stopped / "results.csv") == rows
    Image.open(CAT).convert("RGB").rotate(45).save(tmp_path / "photos" / NAMES[0])
    cli.main(["resume", "."])
    assert [new == old for new, old in zip(table(stopped / "results.csv"), rows, strict=True)] == [False] * 2 + [
        True
    ] * 4


def test_a_folder_without_photos_leaves_no_run(words, tmp_path):
    for folder, message in (("model", "holds no photo"), (str(CAT), "is no folder")):
        with pytest.raises(SystemExit, match=message):
            cli.main([*words[:2], folder, *words[3:], "--out", "run"])
        assert not (tmp_path / "run").exists()
