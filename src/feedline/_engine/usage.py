"""What the kernel knows of a thread's CPU time and a process's memory."""

import time
from contextlib import suppress
from pathlib import Path


def thread_seconds() -> tuple[float, float]:
    """How long this thread has run, and how long it has queued for a core (0 if not known)."""
    queued = 0.0
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        queued = int(file.read(128).split()[1]) / 1e9
    return time.thread_time(), queued


def memory_of(pid: int | str = "self") -> int | None:
    """A process's resident bytes, with shared pages divided among their users. Linux only."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return None
