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
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import paired
from benchmarks.rows import ROWS
from benchmarks.runner import Hosts, prepare
from benchmarks.selection import find_rows, find_shapes
from benchmarks.spec import Job, Loader, Setting, Unavailable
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
    from feedline._plan.host import Host
    from feedline._plan.meter import WorkerMeter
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
        (WorkerMeter, "drain", nothing),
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


def one_pass(loader: Loader) -> None:
    deque(loader, maxlen=0)


def fastest(
    build: Callable[..., Loader], settings: Sequence[Setting]
) -> tuple[float, Setting, Loader]:
    """The settings take turns, since the machine's speed drifts by more than they may differ."""
    loaders = [build(**setting) for setting in settings]
    rounds = [[paired.seconds(partial(one_pass, one)) for one in loaders] for _ in range(7)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return min(zip(medians, settings, loaders, strict=True), key=lambda trial: trial[0])


def is_precise(ratios: list[float]) -> bool:
    return len(ratios) >= LEAST_RATIOS and paired.median_and_error(ratios)[1] < ERROR


class Trial:
    """One row, in a process of its own."""

    def __init__(self, name: str) -> None:
        self._row = ROWS[name]

    def measure(self, job: Job, budget: float) -> tuple[Setting, list[float]]:
        """At the fastest setting: the ratios of the time with timing to the time without."""
        import torch

        os.environ["FEEDLINE_CACHE"] = str(job.folder / "cache")
        multiprocessing.set_start_method("fork", force=True)
        ours, switch = self._row.contender("feedline"), Switch()
        source = (ours.setup or self._row.setup)(job)
        seconds, setting, loader = fastest(partial(ours.build, job, source), ours.settings)
        switch.survey()
        run, repeats = partial(one_pass, loader), max(1, round(TURN_SECONDS / seconds))

        def turn(timed: bool) -> float:
            switch.set(timed)
            torch.manual_seed(0)  # Every turn then has the same order and the same crops.
            paired.seconds(run, repeats // 4)  # The interpreter adapts to the changed code.
            return paired.seconds(run, repeats)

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
                    with closing(host.fork(600 + options.seconds, Trial, row.name)) as trial:
                        setting, ratios = trial.call("measure", job, options.seconds)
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
