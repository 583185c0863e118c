"""The per-user disk cache."""

import stat

import pytest
from support.processes import needs_posix_permissions

from recordio import UsageError
from recordio.storage import disk_cache


@needs_posix_permissions
def test_cached_file_is_private_in_world_readable_directory(tmp_path):
    tmp_path.chmod(0o755)
    path = tmp_path / "index"
    assert disk_cache.try_write_file(str(path), [b"a", b"b"])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"ab"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_invalid_size_limit_names_environment_variable(monkeypatch):
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "large")
    with pytest.raises(UsageError, match=r"RECORDIO_CACHE_SIZE must be a number.*got 'large'"):
        disk_cache.get_size_limit()
