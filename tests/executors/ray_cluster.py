"""A two-node Ray cluster that can reach nothing but loopback, for tests and the benchmark."""

import contextlib
import os
import socket
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.isolation import run_isolated

LAUNCHED = "BATCHLINE_ISOLATED_RAY"
NODE = {
    "num_cpus": 1,
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "object_store_memory": 200 << 20,
}


def launch(*arguments, **options):
    """Run Python with `arguments` where it may call `two_nodes`. Skips if it cannot."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # socket paths are short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        env = {
            LAUNCHED: 1,
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_TMPDIR": home,
        }
        return run_isolated(sys.executable, *arguments, env=env, **options)


class _UsageReports(BaseHTTPRequestHandler):
    """Ray posts a report even with statistics off. This takes it."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def two_nodes():
    """The cluster, connected. Its nodes have the resources "head" and "other"."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if LAUNCHED not in os.environ or interfaces != ["lo"] or "ray" in sys.modules:
        raise RuntimeError("Start this program through launch(), and import Ray only afterwards.")
    with ThreadingHTTPServer(("127.0.0.1", 0), _UsageReports) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        os.environ["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{listener.server_port}/"

        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for name in ("head", "other"):
                cluster.add_node(**NODE, resources={name: 1})
            connect(cluster)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            listener.shutdown()


def connect(cluster):
    import ray

    ray.init(address=cluster.address, _node_ip_address="127.0.0.1")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
