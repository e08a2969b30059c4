"""Small costs, measured on one loader that takes turns with and without them.

Two processes differ by several percent for as long as they live, which would hide such a cost.
"""

import math
import statistics
import time
from collections.abc import Callable


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return time.perf_counter() - began


def ratio(timed: Callable[[bool], float]) -> float:
    """The time with over the time without, in an order that cancels a steady drift."""
    first, second, third, fourth = map(timed, (True, False, False, True))
    return (first + fourth) / (second + third)


def median_and_error(values: list[float]) -> tuple[float, float]:
    """The median, and half the width of its 95% confidence interval."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return statistics.median(ordered), (ordered[-1 - outside] - ordered[outside]) / 2
