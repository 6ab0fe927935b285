"""A write that fails or is killed names its file and leaves nothing behind."""

import os
import resource
import subprocess
import sys

import pytest

from quantemu.io.atomic import write_files


@pytest.fixture(params=["nameless", "named"])
def staging(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_only_the_files_are_left(tmp_path, staging):
    write_files({tmp_path / "a" / "b": b"old"})
    write_files({tmp_path / "a" / "b": b"new"}, replace=True)
    assert [(path.name, path.read_bytes()) for path in (tmp_path / "a").iterdir()] == [("b", b"new")]


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failure_names_the_file_and_removes_new_folders(tmp_path, staging, failing, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, failing, fail)
    monkeypatch.setattr(type(tmp_path), "replace", lambda *paths: os.replace(*paths))
    with pytest.raises(OSError, match=r"No space.*out\.bin"):
        write_files({tmp_path / "a" / "b" / "out.bin": b"1"})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_a_killed_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    script = (
        "import os, pathlib, sys; from quantemu.io.atomic import write_files\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "write_files({pathlib.Path(sys.argv[1]): b'new'}, replace=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a"]).returncode == -9
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_more_files_than_can_be_open_at_once(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        write_files({tmp_path / str(number): b"" for number in range(210)})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(list(tmp_path.iterdir())) == 210
