"""A folder served on loopback, as plain HTTP and as just enough of S3, with faults on demand."""

import hashlib
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

KEY, SECRET = "made-up-key-id", "made-up-secret"


class Server(ThreadingHTTPServer):
    """Each of `faults` befalls one GET: a status, "cut" or "stall". `requests` has them all."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.sent = [], deque(), 0
        self.has_ranges = self.heeds_if_match = True
        self.etag = '"{}"'
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        self.options = {"endpoint": self.url, "region": "us-east-1", **keys}

    def handle_error(self, request, client_address):
        """Clients hang up."""


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, url, fault = self.server, urlsplit(self.path), None
        path, signature = server.folder / unquote(url.path[1:]), self.headers["Authorization"]
        server.requests.append((self.command, url.path, self.headers["Range"]))
        with suppress(IndexError):
            fault = self.command == "GET" and server.faults.popleft()
        if signature and f"Credential={KEY}/" not in signature:
            fault = 403
        if type(fault) is int:  # as real stores do, it repeats what it was sent
            return self._answer(fault, f"<Error>{signature}</Error>".encode())
        if "list-type" in url.query:
            return self._answer(200, self._listing(path, parse_qs(url.query)))
        if not path.is_file():
            return self._answer(404)
        data, headers = path.read_bytes(), {"ETag": self._etag(path)}
        if server.heeds_if_match and self.headers["If-Match"] not in (None, headers["ETag"]):
            return self._answer(412)
        if not (self.headers["Range"] and server.has_ranges):
            return self._answer(200, data, headers, fault)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return self._answer(416)
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self._answer(206, data[first : last + 1], headers, fault)

    do_HEAD = do_GET

    def do_PUT(self):
        path = self.server.folder / unquote(self.path[1:])
        path.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(200, headers={"ETag": self._etag(path)})

    def _etag(self, path):
        return self.server.etag.format(hashlib.md5(path.read_bytes()).hexdigest())

    def _listing(self, bucket, query):
        (prefix,) = query.get("prefix", [""])
        found = (bucket / prefix).glob("*" if "delimiter" in query else "**/*")
        items = "".join(
            f"<Contents><Key>{escape(path.relative_to(bucket).as_posix())}</Key>"
            f"<Size>{path.stat().st_size}</Size><ETag>{self._etag(path)}</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for path in sorted(found)
            if path.is_file()
        )
        return f"<ListBucketResult>{items}</ListBucketResult>".encode()

    def _answer(self, status, body=b"", headers=None, fault=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body := body[: len(body) // 2] if fault else body)
            self.wfile.write(body)
        time.sleep(2 * (fault == "stall"))
        self.close_connection = bool(fault)

    def log_message(self, *arguments):
        pass
