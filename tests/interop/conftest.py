"""Fixtures of the interop tests: servers on loopback, and a guard against any other host."""

import os
import shutil
import socket

import pytest
from support import servers


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Make a misconfigured client fail at name resolution, before it sends a request."""
    original_getaddrinfo = socket.getaddrinfo

    def resolve_local_host(host, *arguments, **options):
        assert host in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()), host
        return original_getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_local_host)


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr("recordio.storage.remote.INITIAL_RETRY_DELAY", 0.001)


@pytest.fixture
def http_server(tmp_path):
    """An HTTP server for the files in `tmp_path`."""
    with servers.FileServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def s3_port():
    """The port of an S3 server that has a bucket named "data"."""
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    with servers.run_s3_server() as port:
        yield port
