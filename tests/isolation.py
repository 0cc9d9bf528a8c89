"""Running a command in a network namespace that has nothing but loopback.

Ray and torchrun reach beyond loopback by default, so tests start them only through `run_isolated`.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The mapped address is for torchrun, which would otherwise ask a name server about it.
HOSTS = "127.0.0.1 localhost {name}\n::1 localhost\n::ffff:127.0.0.1 localhost\n"
SET_UP = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@"'
LIST_INTERFACES = "import socket; print(*(name for _, name in socket.if_nameindex()))"


def run_isolated(*command, env=None, cwd=ROOT, timeout=240, check=True):
    """Run `command` where only loopback exists, or skip the test if this machine cannot.

    `env` is added to the environment. Whatever the command leaves in its process group is ended.
    Returns a `CompletedProcess` with the output as text.
    """
    flags, problem = _unshare_flags()
    if problem:
        no_namespace(f"cannot make a network namespace with only loopback: {problem}")
    result = _run(flags, command, env or {}, cwd, timeout)
    assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def no_namespace(reason):
    """Skip the test, or fail it where BATCHLINE_NAMESPACES=required, as in the workflow."""
    (pytest.fail if os.environ.get("BATCHLINE_NAMESPACES") == "required" else pytest.skip)(reason)


def torchrun(processes, *arguments, **options):
    """`run_isolated` for a script under torchrun, on one node."""
    return run_isolated(
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1"),
        *(f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        *arguments,
        **options,
    )


@functools.cache
def _unshare_flags():
    """The flags that make such a namespace here, or why none do."""
    for flags in ("-nm", "-rnm"):  # the second needs no root
        try:
            probe = _run(flags, [sys.executable, "-c", LIST_INTERFACES], {}, ROOT, 60)
        except FileNotFoundError:
            return None, "unshare is not installed"
        if probe.returncode == 0 and probe.stdout.split() == ["lo"]:
            return flags, None
    return None, probe.stderr.strip() or f"a new one has the interfaces {probe.stdout.strip()}"


def _run(flags, command, env, cwd, timeout):
    with tempfile.TemporaryDirectory() as folder:
        hosts, stdout, stderr = (Path(folder, name) for name in ("hosts", "stdout", "stderr"))
        hosts.write_text(HOSTS.format(name=os.uname().nodename))
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env}
        environment["PATH"] = f"{environment.get('PATH', os.defpath)}:/usr/sbin:/sbin"  # for `ip`
        # Files, because a grandchild that outlives the command would hold a pipe open.
        with stdout.open("w") as out, stderr.open("w") as err:
            process = subprocess.Popen(
                ["unshare", flags, "sh", "-c", SET_UP, hosts, *map(str, command)],
                env={name: str(value) for name, value in environment.items()},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired as error:
            error.add_note(f"{stdout.read_text()}\n{stderr.read_text()}")
            raise
        finally:
            _end(process)
        return subprocess.CompletedProcess(
            command, process.returncode, stdout.read_text(), stderr.read_text()
        )


def _end(process):
    process.terminate()  # lets torchrun stop its ranks, which have groups of their own
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
