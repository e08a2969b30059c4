"""Imported only by the fork server, so that Ctrl-C cannot hit a worker that is still starting."""

import multiprocessing
import signal
import sys
from multiprocessing import util
from typing import Any


def _release(_: Any) -> None:
    """Our workers lift the block themselves, once they ignore the signal."""
    if not multiprocessing.current_process().name.startswith("feedline-"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


# A tool that imports every module must keep its Ctrl-C.
if any("multiprocessing.forkserver import main" in argument for argument in sys.orig_argv):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    util.register_after_fork(_release, _release)
