import errno
import os

import pytest

from difflab.experiments import run_folder

fcntl = pytest.importorskip("fcntl")


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.filterwarnings("ignore:.*lock")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_starts_and_resumes_without_flock(tmp_path, monkeypatch, code):
    break_flock(monkeypatch, code)
    with run_folder.created(tmp_path / "run", "wave", {"seed": 3}, {}, ()):
        pass
    with run_folder.reopened(tmp_path / "run") as found:
        assert found == ("wave", {"seed": 3})
    with pytest.raises(FileExistsError, match="already holds"), run_folder.created(tmp_path / "run", "", {}, {}, ()):
        pass


@pytest.mark.filterwarnings("ignore:.*lock")
def test_a_run_resumes_after_a_move_to_where_there_is_no_flock(tmp_path, monkeypatch):
    with run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass
    (tmp_path / ".lock").touch()
    break_flock(monkeypatch, errno.ENOSYS)
    with run_folder.reopened(tmp_path) as found:
        assert found == ("wave", {})


def test_an_unguarded_folder_is_pointed_out(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    with pytest.warns(UserWarning, match="has no locks"), run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass


def test_another_failure_to_lock_names_the_folder(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=r"Cannot lock .*Input/output"), run_folder.created(tmp_path, "wave", {}, {}, ()):
        pass
