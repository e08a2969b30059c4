"""One contender at one setting, inside its own process: builds the loader and runs its passes."""

import time
from functools import cached_property

from benchmarks.content import Content, read_pass
from benchmarks.spec import Contender, Figures, Job, Loader, Row, Setting


class Session:
    def __init__(self, row: Row, contender: Contender, setting: Setting, job: Job) -> None:
        self._row = row
        self._contender = contender
        self._setting = setting
        self._job = job
        self._input = (contender.setup or row.setup)(job)

    @cached_property
    def _loader(self) -> Loader:
        """Built inside the first pass, whose time therefore includes it."""
        return self._contender.build(self._job, self._input, **self._setting)

    def read(self) -> Content:
        return read_pass(self._row, self._loader)

    def time_passes(self, at_least: float) -> Figures:
        """The mean of as many whole passes as fill `at_least` seconds."""
        if self._row.measure:
            return self._row.measure(self._job, self._loader)
        passes = batches = 0
        elapsed = -1.0
        started = time.perf_counter()
        while elapsed < at_least:
            for _ in self._loader:
                batches += 1
            passes += 1
            elapsed = time.perf_counter() - started
        return {"cost": elapsed / passes, "batches": batches / passes}

    def estimate_pass(self, batches: float, window: float) -> Figures:
        """The wait for the first batch, plus the rest at the pace of the next `window` seconds."""
        started = time.perf_counter()
        for done, _ in enumerate(self._loader):
            now = time.perf_counter()
            if done == 0:
                first = now
            elif now - first > window and done < batches:
                return {"cost": first - started + (now - first) / done * (batches - 1)}
        return {"cost": time.perf_counter() - started}
