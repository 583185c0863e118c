"""Creates and lists files."""

import contextlib
import os

import pytest


def write_file(path, data):
    """Write bytes or text to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def create_symlink(path, target):
    """Create a symbolic link at `path`, or skip the test if Windows does not permit it."""
    with contextlib.suppress(OSError if os.name == "nt" else ()):
        path.symlink_to(target, target_is_directory=(path.parent / target).is_dir())
    if not path.is_symlink():
        pytest.skip("this system cannot create symbolic links")
    return path


def read_directory(directory):
    """Return the content of every file under `directory`, keyed by its relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }


def list_visible_files(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
