"""Small costs, measured on one loader that takes turns with and without them.

Two processes differ by several percent for as long as they live, which would hide such a cost.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return time.perf_counter() - began


def ratios(timed: Callable[[bool], float]) -> Iterator[float]:
    """The time with over the time without, from four turns in an order that cancels a drift.

    A burst of noise more often hits the outer two turns than the inner two, so they swap sides.
    """
    for outer in itertools.cycle((True, False)):
        first, second, third, fourth = map(timed, (outer, not outer, not outer, outer))
        yield ((first + fourth) / (second + third)) ** (1 if outer else -1)


def median_and_error(values: list[float]) -> tuple[float, float]:
    """The median, and half the width of its 95% confidence interval."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return statistics.median(ordered), (ordered[-1 - outside] - ordered[outside]) / 2
