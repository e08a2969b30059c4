"""What the timing behind `stats()` costs on each row.

Run it with `python -m benchmarks.stats_cost`. feedline has no switch for its timing, so this
takes the timing out from the outside.
"""

import argparse
import gc
import mmap
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import paired
from benchmarks.rows import ROWS
from benchmarks.runner import Hosts, prepare
from benchmarks.selection import find_rows, find_shapes
from benchmarks.session import Session
from benchmarks.spec import Job, Setting, Unavailable
from benchmarks.tables import markdown

LIMIT = 0.02
#: A row is measured until its interval is this narrow, or its time is up.
ERROR, LEAST_RATIOS = 0.003, 30
TURN_SECONDS = 0.03


def nothing(*_: Any, **__: Any) -> None:
    pass


def without_timing() -> list[tuple[Any, str, Any]]:
    """Each attribute that measures, and what to put in its place."""
    from feedline._loader import loader
    from feedline._pipes import concurrent, reading, shuffling
    from feedline._plan import meter
    from feedline._plan.host import Host
    from feedline._plan.stage import Stage

    # Changing `Ledger` itself would undo the interpreter's tuning of it, and so add to its cost.
    class Untimed(loader.Ledger):
        def started(self, current: Any, began: float) -> int:
            return sys.maxsize

        def ended(self, current: Any, stopping: float | None) -> None:
            pass

    shared = Untimed()
    unclocked = property(lambda _: False, lambda stage, value: vars(stage).update(clocked=value))
    return [
        (loader, "Ledger", lambda: shared),
        *((one, "__class__", Untimed) for one in gc.get_objects() if type(one) is loader.Ledger),
        (Stage, "clocked", unclocked),
        (meter.WorkerMeter, "drain", nothing),
        (meter, "thread_usage", lambda: (0.0, 0.0, 0)),
        (Host, "account", nothing),
        (Host, "charged", lambda _, label, items: items),
        *((module, "perf_counter", float) for module in (concurrent, reading, shuffling)),
    ]


class Switch:
    """Turns the timing off and on, here and in the workers that are forked from here."""

    def __init__(self) -> None:
        from feedline._plan.resident import Resident

        self._off, self._applied = mmap.mmap(-1, 1), 0
        host_for = Resident.host_for

        def following(*args: Any, **options: Any) -> Any:
            self._follow()
            return host_for(*args, **options)

        Resident.host_for = following
        self.survey()

    def survey(self) -> None:
        """Find what there is to change. To be called with the timing on."""
        self._changes = [
            (owner, name, getattr(owner, name), off) for owner, name, off in without_timing()
        ]

    def set(self, timed: bool) -> None:
        self._off[0] = not timed
        self._follow()

    def _follow(self) -> None:
        if self._applied != (is_off := self._off[0]):
            self._applied = is_off
            for owner, name, on, off in self._changes:
                setattr(owner, name, off if is_off else on)


def cold_pass(session: Session, job: Job) -> tuple[float, list[str]]:
    """The seconds of a first pass in a fork of this process, and the modules that it imported."""
    ours, theirs = multiprocessing.Pipe()

    def run() -> None:
        os.environ["FEEDLINE_CACHE"] = tempfile.mkdtemp(dir=job.folder)
        theirs.send((session.time_passes(0)["cost"], session.imported()))

    process = multiprocessing.Process(target=run)
    with theirs:
        process.start()
    figures: tuple[float, list[str]] = ours.recv()
    process.join()
    return figures


def is_precise(ratios: list[float]) -> bool:
    return len(ratios) >= LEAST_RATIOS and paired.median_and_error(ratios)[1] < ERROR


class Trial:
    """One row, in a process of its own."""

    def __init__(self, name: str, job: Job) -> None:
        os.environ["FEEDLINE_CACHE"] = str(job.folder / "cache")
        multiprocessing.set_start_method("fork", force=True)
        row, self._switch = ROWS[name], Switch()
        ours, self._job, self._fresh = row.contender("feedline"), job, row.fresh
        self._settings = ours.settings
        self._sessions = [Session(row, ours, setting, job) for setting in ours.settings]

    def imported(self) -> list[str]:
        """What cold passes would import, which is no part of any row's time."""
        return [name for one in self._sessions for name in cold_pass(one, self._job)[1]]

    def _seconds(self, session: Session) -> float:
        if self._fresh:
            return cold_pass(session, self._job)[0]
        return session.time_passes(TURN_SECONDS)["cost"]

    def _fastest(self) -> tuple[float, Setting, Session]:
        """The settings take turns, since the machine's speed drifts by more than they differ."""
        sessions, self._sessions = self._sessions, []
        rounds = [list(map(self._seconds, sessions)) for _ in range(7)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return min(zip(medians, self._settings, sessions, strict=True), key=itemgetter(0))

    def measure(self, budget: float) -> tuple[Setting, list[float]]:
        """At the fastest setting: the ratios of the time with timing to the time without."""
        import torch

        seconds, setting, session = self._fastest()
        self._switch.survey()

        def turn(timed: bool) -> float:
            self._switch.set(timed)
            torch.manual_seed(0)  # Every turn then has the same order and the same crops.
            if seconds < TURN_SECONDS / 4:  # The interpreter adapts to the changed code.
                session.time_passes(TURN_SECONDS / 4)
            return self._seconds(session)

        ratios, deadline = [], time.monotonic() + budget
        for ratio in paired.ratios(turn):
            ratios.append(ratio)
            if time.monotonic() > deadline or is_precise(ratios):
                break
        return setting, ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stats_cost", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="default: every row that times whole passes")
    add("--seconds", type=float, default=150, help="the most time to spend on a row")
    add("--scale", type=float, default=1, help="multiply each row's number of samples")
    add("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    options = parser.parse_intermixed_args()
    rows = [row for row in find_rows(options.rows, False) if row.unit != "x" and not row.measure]
    lines = [["Row", "Workers", "Cost of timing", f"Under {LIMIT:.0%}"]]
    with closing(Hosts(None)) as hosts:
        for row, shape in zip(rows, find_shapes(rows, [], options.scale), strict=True):
            host = hosts[row.contender("feedline").needs]
            with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
                job = Job(SimpleNamespace(**shape), Path(folder), options.data.resolve())
                try:
                    prepare(row, job, hosts, 600)
                    start = partial(host.fork, 600 + options.seconds, Trial, row.name, job)
                    if row.fresh:
                        with closing(start()) as trial:
                            host.preload(trial.call("imported"))
                    with closing(start()) as trial:
                        setting, ratios = trial.call("measure", options.seconds)
                except Unavailable as error:
                    print(f"{row.name} is absent: {error}", flush=True)
                    continue
            ratio, error = paired.median_and_error(ratios)
            workers = f"{setting.get('num_workers', '')} {setting.get('executor', '')}".strip()
            met = "yes" if ratio - 1 < LIMIT else "**no**"
            lines.append([row.name, workers, f"{ratio - 1:.1%} ± {error:.1%}", met])
            print(*lines[-1], sep="  ", flush=True)
    print(f"\n{markdown(lines)}")


if __name__ == "__main__":
    main()
