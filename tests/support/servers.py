"""Storage servers on the loopback interface, for the interop tests and the benchmarks."""

import base64
import contextlib
import hashlib
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.parse
import xml.sax.saxutils
from pathlib import Path, PurePosixPath
from typing import NamedTuple

CREDENTIALS = {"key": "dummy-key", "secret": "dummy-secret"}


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def run_s3_server():
    """Start SeaweedFS's S3 server with a bucket named "data", and yield its port."""
    port_flags = [
        f"{service}.port{suffix}"
        for service in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    ]
    ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
    flags = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-volume.max=200",
        "-master.volumeSizeLimitMB=256",
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    environment = os.environ | {
        "AWS_ACCESS_KEY_ID": CREDENTIALS["key"],
        "AWS_SECRET_ACCESS_KEY": CREDENTIALS["secret"],
    }
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        command = [shutil.which("weed"), "server", f"-dir={directory}", *flags]
        with (
            open(log_path, "wb") as log_file,
            subprocess.Popen(
                command, stdout=log_file, stderr=log_file, cwd=directory, env=environment
            ) as process,
        ):
            try:
                _wait_for_bucket(ports["s3.port"], process, log_path)
                yield ports["s3.port"]
            finally:
                process.kill()


def get_s3_options(port):
    """Return the `storage_options` for the S3 server or proxy at `port`."""
    return {**CREDENTIALS, "endpoint_url": f"http://127.0.0.1:{port}"}


def _wait_for_bucket(port, process, log_path):
    """Create the bucket, and retry until the server accepts a write to it."""
    import s3fs

    for _ in range(120):
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            file_system = s3fs.S3FileSystem(**get_s3_options(port), skip_instance_cache=True)
            with contextlib.suppress(FileExistsError):
                file_system.mkdir("data")
            file_system.pipe("data/ready", b"x" * 5000)
            return
        except OSError:
            if process.poll() is not None:
                break
            time.sleep(0.5)
    raise RuntimeError(f"SeaweedFS did not start:\n{log_path.read_text()[-3000:]}")


def create_ray_environment(home_directory):
    """Return the environment variables that confine Ray to loopback. Set them before importing Ray.

    Even with usage statistics disabled, Ray queries the cloud metadata servers to identify its
    provider, unless a bootstrap file in HOME names one. That file is written to `home_directory`.
    """
    Path(home_directory).mkdir(parents=True, exist_ok=True)
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes


class LoggedRequest(NamedTuple):
    method: str
    path: str
    response_size: int


def _create_empty_response(status, headers=None):
    return Response(status, {"Content-Length": 0, **(headers or {})}, b"")


def _create_json_response(value, status=200, headers=None):
    body = json.dumps(value).encode()
    content_headers = {"Content-Length": len(body), "Content-Type": "application/json"}
    return Response(status, content_headers | (headers or {}), body)


def _create_range_response(request, size, read_range, headers):
    """Return the response to a GET or HEAD request for a file of `size` bytes, or a range of it.

    `read_range(start, stop)` returns the file's content.
    """
    status, start, stop = 200, 0, size
    if match := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
        status, start, stop = 206, int(match[1]), min(int(match[2]) + 1, size)
        if start >= size:
            return _create_empty_response(416)
        headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}
    body = read_range(start, stop) if request.command == "GET" else b""
    return Response(status, headers | {"Content-Length": stop - start}, body)


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    """Sends the server's response to each request, or the failure that a test injects."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def serve_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        failure = self.server.inject_failure(self.command, self.path)
        if isinstance(failure, int):
            body = b"" if self.command == "HEAD" else self.server.create_error_body(failure)
            self.server.log.append(LoggedRequest(self.command, self.path, 0))
            self._write_response(failure, {"Content-Length": len(body)}, body)
            return
        status, headers, body = self.server.create_response(self, request_body)
        if failure == "truncate":
            body = body[: len(body) // 2]
            headers["Content-Length"] = len(body)
        self.server.log.append(LoggedRequest(self.command, self.path, len(body)))
        if failure == "disconnect":
            body = body[: len(body) // 2]
            self.close_connection = True
        self._write_response(status, headers, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve_request

    def _write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    """An HTTP server on a background thread. Subclasses implement `create_response`.

    delay: the seconds that each request waits.
    log: a LoggedRequest for each request.
    inject_failure: called with the method and path of each request. It returns None for a normal
        response, an HTTP error status, "truncate" for a well-formed response with half the body, or
        "disconnect" to close the connection after half the body.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.delay = 0
        self.log = []
        self.inject_failure = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()

    def create_error_body(self, status):
        """Return the body of an injected error. The default is in the format of S3."""
        code = "SlowDown" if status == 503 else "AccessDenied"
        return f"<Error><Code>{code}</Code></Error>".encode()

    @property
    def bytes_sent(self):
        return sum(request.response_size for request in self.log)


class ProxyServer(_Server):
    """Forwards each request to the server at `upstream_port`."""

    def __init__(self, upstream_port):
        self._upstream_port = upstream_port
        super().__init__()

    def create_response(self, request, request_body):
        connection = http.client.HTTPConnection("127.0.0.1", self._upstream_port)
        with contextlib.closing(connection):
            connection.request(request.command, request.path, request_body, dict(request.headers))
            response = connection.getresponse()
            body = response.read()
        headers = {
            name: value
            for name, value in response.getheaders()
            if name not in ("Transfer-Encoding", "Connection")
        }
        if request.command != "HEAD":
            headers["Content-Length"] = len(body)
        return Response(response.status, headers, body)


class FileServer(_Server):
    """Serves the files of `directory`, by path or by the query `?file=`, with ranges and ETags.

    extra_headers: sent with every file.
    ignores_ranges: send the entire file in response to a range request.
    """

    def __init__(self, directory):
        self._directory = Path(directory)
        self.extra_headers = {}
        self.ignores_ranges = False
        super().__init__()

    def create_response(self, request, request_body):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        path = self._directory / (query.get("file") or urllib.parse.unquote(url.path).lstrip("/"))
        if not path.is_file():
            return _create_empty_response(404)
        if self.ignores_ranges:
            del request.headers["Range"]

        def read_range(start, stop):
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        file_status = path.stat()
        headers = {"ETag": f'"{file_status.st_mtime_ns}"'} | self.extra_headers
        return _create_range_response(request, file_status.st_size, read_range, headers)


@contextlib.contextmanager
def run_gcs_emulator():
    """Start gcp-storage-emulator with a bucket named "data", and yield a proxy for it."""
    from gcp_storage_emulator.server import create_server

    (port,) = find_free_ports(1)
    with create_server("127.0.0.1", port, True, "data"), _GcsProxyServer(port) as proxy:
        yield proxy


class _GcsProxyServer(ProxyServer):
    """A proxy for the emulator of Google Cloud Storage.

    has_gzip_encoding: report `Content-Encoding: gzip` for every object, which the emulator cannot.
    """

    has_gzip_encoding = False

    @property
    def storage_options(self):
        return {"token": "anon", "endpoint_url": self.url}

    def create_error_body(self, status):
        return json.dumps({"error": {"code": status, "message": "Injected failure"}}).encode()

    def create_response(self, request, request_body):
        response = super().create_response(request, request_body)
        if not self.has_gzip_encoding or response.status not in (200, 206):
            return response
        if "alt=media" in request.path:
            assert "gzip" in request.headers["Accept-Encoding"], "GCS would decompress the object"
            return response._replace(headers=response.headers | {"Content-Encoding": "gzip"})
        metadata = json.loads(response.body)
        for item in metadata.get("items", [metadata]):
            item["contentEncoding"] = "gzip"
        return _create_json_response(metadata)


class AzureBlobServer(_Server):
    """The part of the Azure Blob API that adlfs uses, for a container named "data".

    A copy stays pending for `pending_poll_count` requests for its properties. It fails if its
    source is deleted before then, or if `copy_fails` is set.
    """

    _LAST_MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"

    def __init__(self):
        self.blobs = {}
        self.pending_poll_count = 2
        self.copy_fails = False
        self._blocks = {}
        self._pending_copies = {}  # destination name -> source name and remaining poll count
        self._copy_statuses = {}
        super().__init__()

    @property
    def storage_options(self):
        key = base64.b64encode(b"dummy-key").decode()
        endpoint = f"{self.url}/account"
        return {
            "connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}"
        }

    def create_response(self, request, request_body):
        name = self._get_blob_name(request.path)
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(request.path).query))
        if query.get("comp") == "list":
            return self._list_blobs(query.get("prefix", ""), query.get("delimiter"))
        if not name:
            return _create_empty_response(200)
        if request.command == "PUT":
            source_url = request.headers.get("x-ms-copy-source")
            return self._put_blob(name, query, source_url, request_body)
        if name not in self.blobs:
            return _create_empty_response(404, {"x-ms-error-code": "BlobNotFound"})
        if request.command == "DELETE":
            del self.blobs[name]
            return _create_empty_response(202)
        return self._get_blob(name, request)

    @staticmethod
    def _get_blob_name(url):
        path = urllib.parse.unquote(urllib.parse.urlsplit(url).path)
        return path.removeprefix("/account/data").lstrip("/")

    def _get_blob(self, name, request):
        if name in self._pending_copies:
            self._advance_copy(name)
        content = self.blobs[name]
        headers = {
            "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
            "Last-Modified": self._LAST_MODIFIED,
            "x-ms-blob-type": "BlockBlob",
        }
        if name in self._copy_statuses:
            headers["x-ms-copy-status"] = self._copy_statuses[name]
        request.headers["Range"] = request.headers.get("x-ms-range", "")
        return _create_range_response(
            request, len(content), lambda start, stop: content[start:stop], headers
        )

    def _put_blob(self, name, query, source_url, request_body):
        if source_url:
            self.blobs[name] = b""
            self._copy_statuses[name] = "pending"
            self._pending_copies[name] = self._get_blob_name(source_url), self.pending_poll_count
            return _create_empty_response(202, {"x-ms-copy-status": "pending"})
        if query.get("comp") == "block":
            self._blocks[name, query["blockid"]] = request_body
        elif query.get("comp") == "blocklist":
            block_ids = re.findall("<Latest>(.*?)</Latest>", request_body.decode())
            self.blobs[name] = b"".join(self._blocks[name, block_id] for block_id in block_ids)
        else:
            self.blobs[name] = request_body
        return _create_empty_response(201)

    def _advance_copy(self, name):
        source_name, poll_count = self._pending_copies.pop(name)
        if self.copy_fails or source_name not in self.blobs:
            self._copy_statuses[name] = "failed"
        elif poll_count:
            self._pending_copies[name] = source_name, poll_count - 1
        else:
            self.blobs[name] = self.blobs[source_name]
            self._copy_statuses[name] = "success"

    def _list_blobs(self, prefix, delimiter):
        entries = {}
        for name, content in sorted(self.blobs.copy().items()):
            if not name.startswith(prefix):
                continue
            if delimiter and "/" in name[len(prefix) :]:
                directory = xml.sax.saxutils.escape(name[: name.index("/", len(prefix)) + 1])
                entries[directory] = f"<BlobPrefix><Name>{directory}</Name></BlobPrefix>"
            else:
                entries[name] = (
                    f"<Blob><Name>{xml.sax.saxutils.escape(name)}</Name><Properties>"
                    f"<Last-Modified>{self._LAST_MODIFIED}</Last-Modified>"
                    f"<Etag>{hashlib.sha1(content).hexdigest()}</Etag>"
                    f"<Content-Length>{len(content)}</Content-Length>"
                    "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                )
        body = (
            f'<EnumerationResults ContainerName="data"><Blobs>{"".join(entries.values())}</Blobs>'
            "<NextMarker/></EnumerationResults>"
        ).encode()
        return Response(200, {"Content-Length": len(body), "Content-Type": "application/xml"}, body)


class HubServer(_Server):
    """The part of the Hugging Face Hub API that its client uses, for the dataset "team/data"."""

    _PATH_PATTERN = re.compile(
        r"(?:/api)?/datasets/team/data/?(?P<endpoint>[^/]*)/?(?P<revision>[^/]*)/?(?P<path>.*)"
    )

    def __init__(self):
        self.files = {}
        self.commit_count = 0
        super().__init__()

    @property
    def storage_options(self):
        return {"token": "hf_dummy", "endpoint": self.url}

    def create_error_body(self, status):
        return b'{"error": "Injected failure"}'

    def create_response(self, request, request_body):
        url = urllib.parse.urlsplit(request.path)
        match = self._PATH_PATTERN.fullmatch(url.path)
        endpoint = match["endpoint"]
        path = urllib.parse.unquote(match["path"]).strip("/")
        if endpoint == "resolve":  # The real Hub redirects like this for large files.
            location = request.path.replace("/resolve/", "/content/")
            return _create_empty_response(302, {"Location": location})
        if endpoint == "content" and path in self.files:
            content = self.files[path]
            headers = {"ETag": f'"{len(content)}-{hash(content)}"'}
            return _create_range_response(
                request, len(content), lambda start, stop: content[start:stop], headers
            )
        if endpoint == "tree" and (not path or path in self._list_paths() - self.files.keys()):
            return self._list_directory(path, "recursive=true" in url.query.lower())
        if endpoint == "paths-info":
            requested_paths = urllib.parse.parse_qs(request_body.decode())["paths"]
            existing_paths = filter(self._list_paths().__contains__, requested_paths)
            return _create_json_response([*map(self._describe_path, existing_paths)])
        if endpoint == "preupload":
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(request_body)["files"]
            ]
            return _create_json_response({"files": files})
        if endpoint == "commit":
            return self._apply_commit([json.loads(line) for line in request_body.splitlines()])
        if endpoint in ("", "revision"):
            return _create_json_response({"id": "team/data", "sha": self._commit_id})
        headers = {"X-Error-Code": "EntryNotFound"}
        return _create_json_response({"error": "No such entry"}, 404, headers)

    @property
    def _commit_id(self):
        return f"{self.commit_count:040}"

    def _describe_path(self, path):
        if path not in self.files:
            return {"type": "directory", "path": path, "oid": "0" * 40}
        content = self.files[path]
        object_id = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": path, "size": len(content), "oid": object_id}

    def _list_paths(self):
        """Return the set of all file and directory paths."""
        directories = {str(parent) for path in self.files for parent in PurePosixPath(path).parents}
        return self.files.keys() | (directories - {"."})

    def _list_directory(self, directory, is_recursive):
        prefix = f"{directory}/" if directory else ""
        paths = [path for path in sorted(self._list_paths()) if path.startswith(prefix)]
        if not is_recursive:
            paths = [path for path in paths if path.rpartition("/")[0] == directory]
        return _create_json_response([*map(self._describe_path, paths)])

    def _apply_commit(self, operations):
        files = dict(self.files)
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        self.files = files
        self.commit_count += 1
        commit_url = f"{self.url}/datasets/team/data/commit/{self._commit_id}"
        return _create_json_response({"commitOid": self._commit_id, "commitUrl": commit_url})
