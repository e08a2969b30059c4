"""Where the time goes. Each process keeps a meter, and workers send theirs with their replies."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from feedline import _counters

#: Seconds by stage, and events by name.
Report = tuple[dict[str, float], dict[str, int]]

_SECONDS_TO_TIME_AN_ITEM = 1e-6
_SHARE_SPENT_ON_TIMING = 0.005


@dataclass(slots=True)
class Clock:
    """One fused stage. Its total is always taken, and is divided by sampling its operators."""

    label: str
    total: float = 0.0
    unreported: float = 0.0
    #: Timing is affordable again once the total has passed this.
    due: float = 0.0
    profile: Counter[str] = field(default_factory=Counter)

    def sampled(self, seconds: Counter[str], items: int) -> None:
        self.profile.update(seconds)
        self.due += items * _SECONDS_TO_TIME_AN_ITEM / _SHARE_SPENT_ON_TIMING


class Meter:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self._clocks: dict[int, Clock] = {}

    def clock(self, slot: int, label: str) -> Clock:
        if slot not in self._clocks:
            self._clocks[slot] = Clock(label)
        return self._clocks[slot]

    def add(self, report: Report) -> None:
        for label, seconds in report[0].items():
            self.seconds[label] += seconds
        if report[1]:
            self.counts.update(report[1])

    def settle(self) -> None:
        """Bring `seconds` and `counts` up to date."""
        for clock in self._clocks.values():
            profile = clock.profile if (whole := clock.profile.total()) > 0 else {clock.label: 1}
            for label, part in profile.items():
                self.seconds[label] += clock.unreported * part / (whole or 1)
            clock.unreported = 0.0
        if events := _counters.collect():
            self.counts.update(events)

    def drain(self) -> Report:
        self.settle()
        report = dict(self.seconds), dict(self.counts)
        self.seconds.clear()
        self.counts.clear()
        return report
