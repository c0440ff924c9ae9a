import importlib
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from avvp_zoo.utils.workers import ProcessWorker, WorkerDiedError

HANDLERS_SOURCE = """
import os, time

def reply_and_sleep(requests):
    yield os.getpid()
    time.sleep(100)

def exit_with_status(requests):
    yield os._exit(next(requests))

def stream_large_replies(requests):
    for index in range(100):
        with open("progress", "a") as file:
            file.write("x")
        yield bytes(1 << 20)
"""

UNGUARDED_SCRIPT = """
import sys
from worker_handlers import reply_and_sleep
from avvp_zoo.utils.workers import ProcessWorker

with open("executions", "a") as file:
    file.write("x")
worker = ProcessWorker(reply_and_sleep)
print(worker.receive(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def handlers(tmp_path, monkeypatch):
    Path("worker_handlers.py").write_text(HANDLERS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("worker_handlers")
    del sys.modules["worker_handlers"]


def test_process_worker_does_not_rerun_script_and_exits_with_killed_parent(handlers):
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "script.py"], **pipes) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        # The worker inherits stderr, so this times out unless the worker has exited too.
        parent.communicate(timeout=30)
    assert Path("executions").read_text() == "x"


def test_process_worker_reports_exit_status(handlers):
    with closing(ProcessWorker(handlers.exit_with_status)) as worker:
        worker.send(7)
        with pytest.raises(WorkerDiedError, match="exited with status 7"):
            worker.receive()


def test_process_worker_bounds_unread_replies(handlers):
    with closing(ProcessWorker(handlers.stream_large_replies, prefetch_count=2)) as worker:
        for received_count in range(1, 21):
            worker.receive()
            time.sleep(0.005)
            # Beyond the queue, one reply is being written and one is waiting to be queued.
            assert len(Path("progress").read_text()) <= received_count + 4
