"""What a loader has measured."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from feedline._plan.meter import Meter
from feedline._plan.resident import Crews


class Ledger:
    """The running totals behind `stats()`."""

    def __init__(self) -> None:
        self.meter = Meter()
        self.batches, self.waited = 0, 0.0
        self.crews: Callable[[], Crews | None] = lambda: None

    def delivered(self, batch: Any, began: float) -> None:
        self.batches += 1
        self.waited += perf_counter() - began

    def ended(self) -> None:
        """A pass has ended."""
