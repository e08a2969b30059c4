"""Many checks in one expensive process: a script records each outcome, and tests read them."""

import json
import traceback
from pathlib import Path

import pytest


def record(path, name, check, *args):
    """Run a check, and append its outcome to a file."""
    try:
        check(*args)
        failure = None
    except Exception:
        failure = traceback.format_exc()
    with open(path, "a") as file:
        print(json.dumps([name, failure]), file=file)


class Outcomes:
    """What the processes of a finished job recorded, one file each."""

    def __init__(self, paths, log):
        self.log = log
        self.found = [
            dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
            for path in map(Path, paths)
        ]

    def check(self, name):
        for found in self.found:
            if name not in found:
                pytest.fail(f"The job ended before this check:\n{self.log[-4000:]}", pytrace=False)
            if found[name] is not None:
                pytest.fail(found[name], pytrace=False)
