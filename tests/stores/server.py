"""A real S3 server that can reach nothing but loopback, for tests and benchmarks.

It is SeaweedFS if `make` could install that, and otherwise moto. BATCHLINE_S3=moto chooses moto.
A cloud client that lacks keys or an endpoint looks for them on the network, so `launch` starts a
program where there is only loopback, and that program calls `serve`:

    with serve() as server, server.store() as store:
        store.put("a.parquet", data)
        bl.Shards(store.s3("*.parquet"), storage_options=store.options)
"""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.isolation import ROOT, run_isolated
from tests.stores.relay import Relay

WEED = ROOT / "build" / "seaweedfs" / "bin" / "weed"
LAUNCHED = "BATCHLINE_ISOLATED_STORE"
BUCKET, REGION = "data", "us-east-1"
KEY, SECRET = "MADEUPKEYID", "made-up-secret-5f3a"


def launch(*arguments, env=None, **options):
    """Run Python with `arguments` where it may call `serve`. Skips the test if it cannot."""
    with tempfile.TemporaryDirectory() as home:  # no profile or cache of the user's is read
        own = {
            LAUNCHED: 1,
            "HOME": home,
            "XDG_CACHE_HOME": Path(home, ".cache"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        return run_isolated(sys.executable, *arguments, env=own | (env or {}), **options)


@contextlib.contextmanager
def serve():
    """The server, with an empty bucket. Anyone may read it; writing takes the keys.

    From here on the environment names this server, with keys that SeaweedFS refuses. So a client
    that loses its options fails, and looks nowhere else.
    """
    if LAUNCHED not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Start this program through launch().")
    kind = os.environ.get("BATCHLINE_S3") or ("seaweedfs" if WEED.exists() else "moto")
    # All ports are free here, but SeaweedFS names files in /tmp after its own, so they must vary.
    port, *other_ports = random.SystemRandom().sample(range(10_000, 30_000), 8)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(environment(f"http://127.0.0.1:{port}", "OTHERKEYID", "another-secret"))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = _moto(port) if kind == "moto" else _seaweedfs(port, other_ports, Path(folder))
        without_keys = {name: x for name, x in os.environ.items() if not name.startswith("AWS_")}
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=without_keys)
        try:
            server = Server(kind, port)
            server.wait(process, Path(log.name))
            yield server
        finally:
            process.kill()
            process.wait()
            for own in [port, *other_ports]:  # it has no option for where these go
                for path in Path("/tmp").glob(f"seaweedfs-*-{own}.sock"):
                    path.unlink()


def environment(endpoint, key=KEY, secret=SECRET):
    """The variables that point any S3 client at `endpoint`."""
    return {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Server:
    def __init__(self, kind, port):
        self.kind, self.port = kind, port
        self.client = client(f"http://127.0.0.1:{port}")
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def store(self, latency_s=0.0):
        """A new, empty folder of the bucket, behind a relay of its own."""
        with Relay(self.port, latency_s) as relay:
            yield Store(self, f"folder{next(self._numbers)}", relay)

    def wait(self, process, log):
        from botocore.exceptions import BotoCoreError, ClientError

        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BotoCoreError, ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                return self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            time.sleep(0.1)
        raise RuntimeError(f"{self.kind} did not start:\n{log.read_text()[-4000:]}")


class Store:
    """A folder on the server. Writes go straight there; its URLs lead through `relay`."""

    def __init__(self, server, folder, relay):
        self.server, self.folder, self.relay = server, folder, relay
        self.environment = environment(relay.url)
        self.options = {
            "endpoint": relay.url,
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": REGION,
        }

    def s3(self, name=""):
        return f"s3://{BUCKET}/{self.folder}/{name}"

    def http(self, name=""):
        return f"{self.relay.url}/{BUCKET}/{self.folder}/{name}"

    def signed(self, name):
        """An HTTP URL whose query holds the key and a signature."""
        return client(self.relay.url).generate_presigned_url("get_object", self._object(name))

    def put(self, name, data):
        self.server.client.put_object(**self._object(name), Body=bytes(data), ACL="public-read")

    def upload(self, folder, under=""):
        """Put every file of a local folder."""
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"{under}{path.relative_to(folder)}", path.read_bytes())

    def get(self, name):
        return self.server.client.get_object(**self._object(name))["Body"].read()

    def names(self):
        found = self.server.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.folder}/")
        return [each["Key"].partition("/")[2] for each in found.get("Contents", [])]

    def delete(self, name):
        self.server.client.delete_object(**self._object(name))

    def _object(self, name):
        return {"Bucket": BUCKET, "Key": f"{self.folder}/{name}"}


def client(endpoint):
    import boto3
    from botocore.config import Config

    config = Config(
        signature_version="s3v4",
        retries={"total_max_attempts": 1},
        request_checksum_calculation="when_required",
    )
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", REGION, endpoint_url=endpoint, config=config, **keys)


def _seaweedfs(port, other_ports, folder):
    identities = [
        {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        },
        {"name": "anonymous", "actions": ["Read", "List"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    options = {
        **dict(zip([*names, "s3.port.grpc"], other_ports, strict=True)),
        "dir": folder,
        "ip": "127.0.0.1",
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
    }
    return [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]


def _moto(port):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
