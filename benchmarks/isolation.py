"""A process group for each contender, which is stopped while any other one is timed.

Importing the peers takes longer than most passes. So a `Host` imports one contender's libraries,
and no other's, once, and forks a new process whenever the harness needs a clean start.
"""

import faulthandler
import importlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import memory
from benchmarks.spec import Unavailable

EXIT_TIMEOUT = 1


class Failed(Exception):
    """A contender raised, died or hung. The message is its traceback, if it left one."""


class Host:
    def __init__(self, needs: tuple[str, ...], log: Path | None) -> None:
        self._preloads: dict[str, None] = {}
        self._socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            self._socket.close()
            _run_and_exit(_serve_forks, theirs, needs, log)
        theirs.close()

    def preload(self, modules: list[str]) -> bool:
        """Has these imported before any later fork. Returns whether any of them was new."""
        known = len(self._preloads)
        self._preloads |= dict.fromkeys(modules)
        return len(self._preloads) > known

    def fork(self, timeout: float, make: Callable[..., object], *args: object) -> "Isolated":
        """Runs `make(*args)` in a new process, which has `timeout` seconds for each call."""
        mine, theirs = Pipe()
        with theirs:
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        mine.send(list(self._preloads))
        return Isolated(mine, timeout, (make, args))

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._socket.close()


class Isolated:
    """An object in another process, which runs, with its workers, only during a call."""

    def __init__(self, connection: Connection, timeout: float, recipe: object) -> None:
        self._timeout = timeout
        self._connection = connection
        self.pid: int = connection.recv()
        try:
            self._ask(recipe, None)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: object, watch: Callable[[], None] | None = None) -> Any:
        """Calls a method of the object, and `watch` repeatedly until it has returned."""
        return self._ask((method, args), watch)

    def close(self) -> None:
        # SIGTERM first, which multiprocessing's tracker survives to remove shared segments.
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + EXIT_TIMEOUT
        while memory.group_members(self.pid) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._signal(signal.SIGKILL)
        self._connection.close()

    def _ask(self, request: object, watch: Callable[[], None] | None) -> Any:
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + self._timeout
        try:
            self._connection.send(request)
            while not self._connection.poll(0.02 if watch else self._timeout):
                if time.monotonic() > deadline:
                    self._signal(signal.SIGUSR1)
                    time.sleep(0.2)  # For the stacks to reach the log.
                    raise Failed(f"no answer in {self._timeout:g} s; its stacks are in the log")
                if watch:
                    watch()
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise Failed("its process died") from None
        finally:
            self._signal(signal.SIGSTOP)
        if isinstance(answer, Exception):
            raise answer
        if watch:
            watch()
        return answer

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS: a group of zombies.
            os.killpg(self.pid, number)


def _run_and_exit(function: Callable[..., None], *args: object) -> NoReturn:
    """A forked child must never return into its parent's code."""
    try:
        function(*args)
    finally:
        os._exit(0)


def _serve_forks(requests: socket.socket, needs: tuple[str, ...], log: Path | None) -> None:
    if log:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
    missing = _import_all(needs)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children are reaped as they end.
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            for module in connection.recv():
                if module not in sys.modules:
                    _import_all((module,))  # A few exist only as another import's side effect.
            if os.fork() == 0:
                requests.close()
                _run_and_exit(_serve_calls, connection, missing)


def _import_all(needs: tuple[str, ...]) -> Exception | None:
    for module in needs:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            return Unavailable(f"{error.name} is not installed")
        except Exception:
            return Failed(traceback.format_exc())
    return None


def _serve_calls(connection: Connection, missing: Exception | None) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR1)
    connection.send(os.getpid())
    make, args = connection.recv()
    made = missing or _attempt(make, args)
    connection.send(made if isinstance(made, Exception) else None)
    while True:
        method, args = connection.recv()
        connection.send(_attempt(getattr(made, method), args))


def _attempt(function: Callable[..., object], args: tuple[object, ...]) -> object:
    try:
        return function(*args)
    except Unavailable as error:
        return error
    except Exception:
        return Failed(traceback.format_exc())
