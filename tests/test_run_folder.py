import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from difflab import storage
from difflab.experiments import run_folder
from difflab.vision.photo import load_photo, load_silhouette

fcntl = pytest.importorskip("fcntl")


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_starts_and_resumes_without_flock(tmp_path, monkeypatch, code):
    break_flock(monkeypatch, code)
    with run_folder.created(tmp_path / "run", "wave", {"seed": 3}, {}, ()):
        pass
    with run_folder.reopened(tmp_path / "run") as found:
        assert found == ("wave", {"seed": 3})
    with pytest.raises(FileExistsError, match="already holds"), run_folder.created(tmp_path / "run", "", {}, {}, ()):
        pass


def test_a_run_resumes_after_a_move_to_where_there_is_no_flock(tmp_path, monkeypatch):
    with run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass
    (tmp_path / ".lock").touch()
    break_flock(monkeypatch, errno.ENOSYS)
    with run_folder.reopened(tmp_path) as found:
        assert found == ("wave", {})


def test_without_flock_a_folder_is_held_until_its_run_is_killed(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(run_folder, "_LEASE_SECONDS", 1.0)
    with run_folder.created(tmp_path, "wave", {}, {}, ()):
        left = (tmp_path / ".lease").read_text().replace(socket.gethostname(), "elsewhere")
        with ThreadPoolExecutor(1) as pool, pytest.raises(FileExistsError, match="Another run is using"):
            pool.submit(run_folder.reopened(tmp_path).__enter__).result()
    (tmp_path / ".lease").write_text(left)
    with run_folder.reopened(tmp_path) as found:
        assert found == ("wave", {})


def test_another_failure_to_lock_names_the_folder(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=r"Cannot lock .*Input/output"), run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass


def test_resuming_removes_what_a_killed_run_was_writing(tmp_path):
    with run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass
    with storage.staging(tmp_path) as unfinished, run_folder.reopened(tmp_path):
        assert not unfinished.exists()


def save_private(path, mode="RGB"):
    """On its side and in another colour space, with a position, and a secret wherever one can be."""
    (exif := Image.Exif()).update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "secret"})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (12.0, 34.0, 56.0)})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, len(mode)), np.uint8))
    pixels.save(path, exif=exif.tobytes(), icc_profile=profile, xmp=b"secret", comment="secret")
    path.write_bytes(path.read_bytes() + b"secret")


def chunks_of(file):
    content, at = file.read_bytes(), 8
    while at < len(content):
        yield content[at + 4 : at + 8]
        at += 12 + int.from_bytes(content[at : at + 4])


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.gif", "cat.heic"])
def test_a_copy_of_a_photo_is_its_pixels_alone(tmp_path, name):
    photo = Path(__file__).parent / "data" / name if name == "cat.heic" else tmp_path / name
    if name != "cat.heic":
        save_private(photo, "RGB" if name == "a.jpg" else "RGBA")
    (tmp_path / "run").mkdir()
    copy = run_folder.copy_picture(photo, tmp_path / "run")
    assert set(chunks_of(copy)) == {b"IHDR", b"IDAT", b"IEND"}
    assert torch.equal(load_photo(copy), load_photo(photo))
    assert torch.equal(load_silhouette(copy), load_silhouette(photo))


def test_a_scene_finds_the_pixels_of_its_pictures(tmp_path):
    (tmp_path / "scenes").mkdir()
    (scene := tmp_path / "scenes/a.toml").write_text("text")
    save_private(tmp_path / "b.jpg")
    copy = run_folder.copy_scene(scene, [Path("../b.jpg")], tmp_path / "run")
    assert copy.read_text() == "text"
    assert set(chunks_of(copy.parent / "../b.jpg")) == {b"IHDR", b"IDAT", b"IEND"}
    assert torch.equal(load_photo(copy.parent / "../b.jpg"), load_photo(tmp_path / "b.jpg"))
