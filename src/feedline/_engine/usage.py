"""What the kernel knows of a thread's CPU time and a process's memory."""

import sys
import time
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import resource  # Here, or each new worker would spend milliseconds on it.


def thread_usage() -> tuple[float, float, int]:
    """This thread's seconds on a core and queued for one, and how often it gave its core up.

    The last two are 0 except on Linux.
    """
    queued = pauses = 0
    if sys.platform == "linux":
        pauses = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1])
    return time.thread_time(), queued / 1e9, pauses


def memory_of(pid: int | str = "self") -> int | None:
    """A process's resident bytes, with shared pages divided among their users. Linux only."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return None
