"""The subprocess that runs the functions of --tools. Unlike a thread, it can be killed in any computation."""

import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from data_tools.agent.worker import Unstoppable, Worker, described
from data_tools.rewards import user_code


class Host:
    """Runs tools in a subprocess, which starts at the first call and again after it dies. Any thread may call."""

    def __init__(self, specs: list[str], seconds: float) -> None:
        self._command = [sys.executable, "-m", __name__, str(seconds), *specs]
        self._link: Connection | None = None
        self._waiting: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()

    def _start(self) -> Connection:
        link, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen(self._command, stdin=theirs.fileno(), env=environment, start_new_session=True)
        theirs.close()
        threading.Thread(target=self._listen, args=[link, process], daemon=True).start()
        return link

    def _listen(self, link: Connection, process: subprocess.Popen) -> None:
        with suppress(EOFError, OSError):
            while True:
                call, *outcome = json.loads(link.recv_bytes())
                self._waiting.pop(call).set_result(outcome)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever its tools have started
        process.wait()
        with self._lock:
            self._link = None
            while self._waiting:
                self._waiting.popitem()[1].set_result(None)

    def call(self, spec: str, arguments: dict[str, Any]) -> list[str] | None:
        """Run a tool and return [result, error], one of which is empty, or None if the process died meanwhile."""
        call, future = uuid.uuid4().hex, Future[Any]()
        with self._lock:
            self._link = self._link or self._start()
            self._waiting[call] = future
            with suppress(OSError):
                self._link.send_bytes(json.dumps([call, spec, arguments]).encode())
        return future.result()


def serve(seconds: float, specs: list[str]) -> None:
    link, sending = Connection(os.dup(0)), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    functions = {spec: user_code.load(spec, "--tools", "") for spec in specs}

    def answer(call: str, future: Future[str]) -> None:
        error = future.exception()
        outcome = ["", described(error, seconds)] if error else [future.result(), ""]
        with sending:
            link.send_bytes(json.dumps([call, *outcome]).encode())
        if isinstance(error, Unstoppable):
            os._exit(1)

    with suppress(EOFError, OSError):
        while True:
            call, spec, arguments = json.loads(link.recv_bytes())
            worker = Worker()
            worker.submit(partial(functions[spec], **arguments), seconds, str).add_done_callback(partial(answer, call))
            worker.close()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(float(sys.argv[1]), sys.argv[2:])
