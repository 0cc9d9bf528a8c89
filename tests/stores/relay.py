"""An HTTP relay in front of a local server. It counts, delays and breaks what passes through."""

import contextlib
import dataclasses
import http.client
import socket
import sys
import threading
from collections.abc import Callable
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ERROR_CODES = {403: "AccessDenied", 404: "NoSuchKey", 429: "SlowDown", 503: "SlowDown"}
HOP_BY_HOP = {"connection", "content-length", "keep-alive", "transfer-encoding"}


@dataclasses.dataclass
class Request:
    """One line of the relay's log. `sent` counts the bytes of the answer's body so far."""

    method: str
    path: str
    headers: http.client.HTTPMessage = dataclasses.field(repr=False)
    fault: object = None
    status: int | None = None
    sent: int = 0


@dataclasses.dataclass
class _Rule:
    fault: object
    times: float
    where: Callable[[Request], bool]


class Relay(ThreadingHTTPServer):
    """Passes GET, HEAD and PUT on to `port`, from threads of this process. Use it in a `with`."""

    request_queue_size = 1024

    def __init__(self, port, latency_s=0.0):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream_port, self.latency_s = port, latency_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log = []
        self.closing = threading.Event()
        self._rules, self._lock = [], threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def inject(self, fault, times=1, where=lambda request: request.method == "GET"):
        """Break the next `times` requests for which `where` holds. `math.inf` is for good.

        A fault is a status to answer with, a function that gives a fault, or one of these:

        - "drop": close the connection without an answer.
        - "silence": never answer.
        - "cut": close the connection after half of the body.
        - "stall": send half of the body, and nothing more.
        - "no ranges": ignore `Range`, as simple web servers do.
        - "no conditions": ignore `If-Match` and `If-Unmodified-Since`.
        - "no etag": those too, and leave `ETag` out of the answer.
        - "weak etag": mark the answer's `ETag` as weak.
        - "cut, no etag": both of those.
        """
        self._rules.append(_Rule(fault, times, where))

    def reset(self):
        """Forget the log, and the faults that are still to come."""
        self.log, self._rules = [], []

    @property
    def bytes(self):
        return sum(request.sent for request in self.log)

    @property
    def faults(self):
        """How many requests have been broken."""
        return sum(request.fault is not None for request in self.log)

    def admit(self, request):
        with self._lock:
            rule = next((x for x in self._rules if x.times > 0 and x.where(request)), None)
            if rule:
                rule.times -= 1
                request.fault = rule.fault() if callable(rule.fault) else rule.fault
            self.log.append(request)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients may leave at any time
            super().handle_error(request, client_address)

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class would ask a name server
        self.server_port = self.socket.getsockname()[1]

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(self.upstream):
            super().handle()

    def do_GET(self):
        request = Request(self.command, self.path, self.headers)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.admit(request)
        self.server.closing.wait(self.server.latency_s)
        if isinstance(request.fault, int):
            self._refuse(request)
        elif request.fault not in ("drop", "silence"):
            self._pass_on(request)
        if request.fault in ("silence", "stall"):
            self.server.closing.wait()
        if request.fault in ("silence", "stall", "drop", "cut", "cut, no etag"):
            self.close_connection = True
            with contextlib.suppress(OSError):  # closing is not enough if a fork holds a copy
                self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_PUT = do_GET

    def _refuse(self, request):
        code = ERROR_CODES.get(request.fault, "InternalError")
        quoted = escape(f"{request.path} {request.headers}")  # S3 quotes a request, with its keys
        body = f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>".encode()
        self._begin(request, request.fault, [("Content-Type", "application/xml")], len(body))
        if request.method != "HEAD":
            self.wfile.write(body)

    def _pass_on(self, request):
        ignored = {
            "no ranges": {"range"},
            "no conditions": {"if-match", "if-unmodified-since"},
            "cut, no etag": {"etag"},
            "no etag": {"if-match", "if-unmodified-since", "etag"},
        }.get(request.fault, set()) | HOP_BY_HOP

        def kept(headers):
            return [(name, value) for name, value in headers.items() if name.lower() not in ignored]

        # `Host` goes on unchanged, because signatures cover it.
        sent = dict(kept(request.headers))
        self.upstream.request(request.method, request.path, self.body or None, sent)
        answer = self.upstream.getresponse()
        if request.fault == "weak etag" and "ETag" in answer.headers:
            answer.headers.replace_header("ETag", f"W/{answer.headers['ETag']}")
        body = b"" if "Content-Length" in answer.headers else answer.read()
        length = int(answer.headers.get("Content-Length", len(body)))
        self._begin(request, answer.status, kept(answer.headers), length)
        if request.method == "HEAD":
            length = 0
        elif request.fault in ("cut", "cut, no etag", "stall"):
            length //= 2
        while request.sent < length and (piece := body or answer.read1(1 << 20)):
            piece = piece[: length - request.sent]
            request.sent += len(piece)
            self.wfile.write(piece)
        answer.close()

    def _begin(self, request, status, headers, length):
        request.status = status
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", length)]:
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *message):
        pass
