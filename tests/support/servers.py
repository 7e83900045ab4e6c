"""Servers on loopback that the tests start and stop."""

import re
import socket
import sys
import threading
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import DEVNULL

from tests.support.running import BIN, free_port, started


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._answer(body=False)

    def do_GET(self):
        self._answer(body=True)

    def _answer(self, body):
        server, name = self.server, self.path.lstrip("/").partition("?")[0]
        server.requests[name] += 1
        path = server.root / name
        if refusal := server.refuse(self.path):
            self.send_response(refusal[0])
            for header in {"Content-Length": "0", **refusal[1]}.items():
                self.send_header(*header)
            return self.end_headers()
        server.gets[name] += body
        if (body and server.gets[name] <= server.busy_answers) or not path.is_file():
            return self.send_error(503 if path.is_file() else 404)
        if body:
            server.before_get(name)
        data = server.tamper(name, path.read_bytes()) if body else path.read_bytes()
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        if asked:
            start, stop = int(asked[1]), int(asked[2] or len(data) - 1) + 1
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            data = data[start:stop]
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if body:
            part = data[: server.drop_after] if name.endswith(".tar") else data
            server.sent[name] += len(part)
            self.wfile.write(part)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # A connection beyond the default of 5 would wait for a second.


@contextmanager
def http_server(root, drop_after=None, busy_answers=0, ranges=True, before_get=lambda _: None):
    """Serves `root`. It drops a shard's connection after `drop_after` bytes, and answers each
    file's first `busy_answers` GETs with 503. `before_get` sees a file's name before it is sent.

    A test may set `refuse`, from a request's path to a status and headers, and `tamper`, from a
    file's name and bytes to the bytes that are sent.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.drop_after = root, drop_after
        server.busy_answers, server.ranges = busy_answers, ranges
        server.before_get = before_get
        server.refuse, server.tamper = lambda _: None, lambda _, data: data
        server.requests, server.gets, server.sent = Counter(), Counter(), Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def ftp_server(root, user, password):
    """Serves `root` to one user, and yields the host with its port."""
    port = free_port()
    flags = ["-i", "127.0.0.1", "-p", port, "-d", root, "-u", user, "-P", password]
    with started([sys.executable, "-m", "pyftpdlib", *flags], stderr=DEVNULL) as process:
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert process.poll() is None
            time.sleep(0.1)
        yield f"127.0.0.1:{port}"


@contextmanager
def s3_server(log):
    """moto's S3 server. Yields the environment that points clients at it; it logs to `log`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [BIN / "moto_server", "-H", "127.0.0.1", "-p", port]
    with log.open("w") as file, started(command, stdout=DEVNULL, stderr=file) as process:
        while True:
            try:
                urllib.request.urlopen(urllib.request.Request(f"{url}/bucket", method="PUT"))
                break
            except OSError:
                assert process.poll() is None
                time.sleep(0.2)
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
