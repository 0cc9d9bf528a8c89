"""However a loop ends, no process, thread, descriptor or segment is left."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from batchline.torch import DataLoader
from tests.datasets import Calls, failing_at
from tests.executors.test_transport import filled, mappings

either = pytest.mark.parametrize("executor", ["processes", "threads"])


@contextmanager
def leaves_nothing():
    def holdings():
        me = psutil.Process()
        new = set(threading.enumerate()) - earlier
        threads = {thread for thread in new if thread.name.startswith("batchline-w")}
        return set(me.children()), me.num_fds(), threads, mappings()

    gc.collect()
    earlier = set(threading.enumerate())  # one that another test left stuck may end meanwhile
    before = holdings()
    gc.disable()  # nothing may wait for the cycle collector
    try:
        yield
        assert holdings() == before
    finally:
        gc.enable()


def load(**options):
    return DataLoader(filled(20), num_workers=2, **options)


@either
@pytest.mark.parametrize("seed", [None, 0])
def test_the_end_of_an_epoch_and_break(executor, seed):
    loader = load(executor=executor, seed=seed)
    with leaves_nothing():
        iterator = iter(loader)
        assert sum(1 for _ in iterator) == 20
    with leaves_nothing():
        for _ in loader:
            break
        del _


@either
def test_an_exception_in_the_loop_or_the_dataset(executor):
    with leaves_nothing(), suppress(ZeroDivisionError):
        for number in map(len, load(executor=executor)):
            number /= 0
    with leaves_nothing(), suppress(ValueError):
        list(DataLoader(Calls(9, failing_at(2)), num_workers=2, executor=executor))


@either
def test_persistent_workers_stop_with_their_loader(executor):
    with leaves_nothing():
        assert sum(1 for _ in load(executor=executor, persistent_workers=True)) == 20
    with leaves_nothing(), load(executor=executor, persistent_workers=True) as loader:
        iterator = iter(loader)
        next(iterator)
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    assert len(list(loader)) == 20
    loader.close()


def test_ctrl_c_stops_the_workers_though_the_iterator_lives_on():
    tester = os.getpid()

    def interrupt(index):
        time.sleep(0.5)
        os.kill(tester, signal.SIGINT)
        time.sleep(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with leaves_nothing():
        iterator = iter(DataLoader(Calls(1, interrupt), num_workers=2))
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "method, ending",
    [("fork", "kill"), ("forkserver", "kill"), ("fork", "ctrl-c"), ("fork", "exit")],
)
def test_workers_end_with_their_parent(method, ending):
    code = f"""
        import os, signal, sys, time
        from batchline.numpy import DataLoader
        signal.signal(signal.SIGINT, signal.default_int_handler)
        class Stuck:
            def __len__(self): return 9
            def __getitem__(self, index): return os.getpid() if index < 2 else time.sleep(200)
        iterator = iter(DataLoader(Stuck(), num_workers=2, multiprocessing_context="{method}"))
        print(*next(iterator), *next(iterator), flush=True)
        sys.stdin.read()
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        if ending == "kill":
            parent.kill()
        elif ending == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)  # as a terminal sends it
        _, errors = parent.communicate(timeout=60)  # the workers hold these pipes too
    assert len(workers) == 2 and errors.count("Traceback") == (ending == "ctrl-c")
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
