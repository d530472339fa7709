import os
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from difflab import storage


def write(path, content=b"new"):
    with storage.atomically(path) as partial:
        partial.write_bytes(content)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
def test_a_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    (file := tmp_path / "a").touch()
    file.chmod(mode)
    os.utime(file, (0, 0))
    with storage.atomically(file) as partial:
        partial.write_bytes(b"new")
        assert mode_of(partial.parent) == 0o700
    assert (mode_of(file), file.read_bytes(), list(tmp_path.iterdir())) == (mode, b"new", [file])
    assert file.stat().st_mtime > 0


def test_a_new_file_has_the_usual_permissions_and_any_name(tmp_path):
    (tmp_path / "plain").touch()
    write(file := tmp_path / ("x" * 255))
    assert mode_of(file) == mode_of(tmp_path / "plain")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owner_and_group(tmp_path):
    (file := tmp_path / "a").touch()
    os.chown(file, 1234, 5678)
    write(file)
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_another_group_does_not_gain_the_rights_of_one_that_cannot_be_kept(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (file := tmp_path / "a").touch()
    file.chmod(0o664)
    os.chown(file, -1, 5678)
    monkeypatch.setattr(os, "chown", refuse)
    write(file)
    assert mode_of(file) == 0o644


def test_a_file_keeps_its_access_list(tmp_path):
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)  # the owner, and one more reader
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (file := tmp_path / "a").touch()
    try:
        os.setxattr(file, "system.posix_acl_access", access)
    except OSError:
        pytest.skip("this file system has no access lists")
    write(file)
    assert os.getxattr(file, "system.posix_acl_access") == access


@pytest.mark.parametrize("exists", [False, True])
def test_links_are_followed_and_stay(tmp_path, exists):
    (tmp_path / "store").mkdir()
    if exists:
        (tmp_path / "store/blob").touch(0o600)
    (tmp_path / "middle").symlink_to("store/blob")
    (link := tmp_path / "a.png").symlink_to("middle")
    with storage.atomically(link) as partial:
        assert partial.suffix == ".png"
        partial.write_bytes(b"new")
    assert link.is_symlink()
    assert (tmp_path / "store/blob").read_bytes() == b"new"
    assert (mode_of(link) == 0o600) == exists


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe)
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"new", True)
    os.close(reader)


def test_two_writers_each_leave_a_whole_file(tmp_path):
    halfway = threading.Barrier(2, timeout=60)

    def write_in_halves(letter):
        with storage.atomically(tmp_path / "a") as partial, partial.open("wb", buffering=0) as file:
            file.write(letter)
            halfway.wait()
            file.write(letter)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_in_halves, [b"x", b"y"]))
    assert [file.read_bytes() for file in tmp_path.iterdir()] in ([b"xx"], [b"yy"])


def test_a_reader_never_sees_parts_of_two_files(tmp_path):
    def save_and_load(size):
        storage.save_tree(tmp_path / "a", "test", 1, {"size": size, "values": torch.full((size,), size)})
        found = storage.load_tree(tmp_path / "a", "test", 1)
        return found["values"].tolist() == [found["size"]] * found["size"]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(60)))


def test_keys_that_print_alike_keep_their_own_tensors(tmp_path):
    storage.save_tree(tmp_path / "a", "test", 1, {"a": {1: torch.tensor(1), "1": torch.tensor(2j)}})
    assert storage.load_tree(tmp_path / "a", "test", 1) == {"a": {1: 1, "1": 2j}}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write(file := tmp_path / "a", b"old")
    with pytest.raises(TypeError):
        write(file, "text")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_what_a_killed_writer_left_goes_after_a_day(tmp_path):
    with storage.staging(tmp_path) as old, storage.staging(tmp_path) as recent:
        os.utime(old, (0, 0))
        write(tmp_path / "a")
        assert (old.exists(), recent.exists()) == (False, True)


def test_a_tilde_is_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    storage.save_tree("~/a", "test", 1, {"b": 2})
    write("~draft")
    assert storage.load_tree("~/a", "test", 1) == {"b": 2}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "~draft"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"There is no folder {tmp_path}/absent\\."):
        write(tmp_path / "absent/a")
    with pytest.raises(FileNotFoundError, match=f"There is no folder {tmp_path}/absent\\."):
        storage.load_tree(tmp_path / "absent/a", "test", 1)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        write(tmp_path)
