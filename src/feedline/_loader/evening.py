"""Making every rank take the same number of steps, and marking the rows that pad."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch

from feedline._collate import count_rows, map_leaves
from feedline._engine.agreement import Ballot
from feedline._engine.notices import announce
from feedline._loader.ranks import Ranks
from feedline._pipes.cursor import Reach
from feedline._pipes.operator import ENDLESS
from feedline._pipes.run import SKIPPED, Run, Share
from feedline._plan.plan import Plan

END: Any = object()
#: In the place of a count of real rows: all but the last.
ALL_BUT_ONE = -1

#: The last padded batches, as the objects that they are made of, with their real rows.
_padded: deque[tuple[list[Any], int]] = deque(maxlen=16)
#: The rows and the real rows of the very last batch that was delivered, if it was padded.
latest: list[tuple[int, int]] = []


def valid(batch: Any) -> int:
    """The number of real rows in a batch just delivered, or in one of its tensors.

    They come first. The rest repeat other samples, so that all ranks take the same steps.
    """
    if not _padded:
        return _rows(batch)
    parts = _parts(batch)
    for known, rows in reversed(_padded):
        if any(part is other for part in parts for other in known):
            return int(rows)
    # Moved to a device or converted, it is made of other objects.
    count = _rows(batch)
    return next((real for size, real in latest if size == count), count)


def _rows(batch: Any) -> int:
    samples = isinstance(batch, list) and batch and isinstance(batch[0], dict | tuple)
    uncollated = samples and (type(batch) is not list or count_rows(batch[0]) == 1)
    return len(batch) if uncollated else count_rows(batch)


def _parts(batch: Any) -> list[Any]:
    parts = [batch]

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray):
            parts.append(leaf)
        return leaf

    map_leaves(batch, collect)
    return parts


def mark_padded(batch: Any, real: int, before: Any) -> None:
    """`before` is the batch before it, which a wrapper that reads ahead has yet to pass on."""
    latest.clear()
    if before is not END:
        _padded.append((_parts(before), valid(before)))
    rows = _rows(batch)
    latest.append((rows, max(0, rows - 1) if real == ALL_BUT_ONE else real))
    _padded.append((_parts(batch), latest[0][1]))


def forget_padded() -> None:
    """Small integers are shared objects, so a real one could pass for an earlier padding."""
    for entry in [entry for entry in _padded if isinstance(entry[0][0], int | str)]:
        _padded.remove(entry)


def counts(plan: Plan, run: Run) -> list[int] | None:
    """How many batches each rank has, if that is known."""
    size = run.terms.rank.of
    if run.terms.skip and plan.resizing != "aligned":
        return None
    lengths = [plan.top._length(run.but(rank=Share(rank, size))) for rank in range(size)]
    return None if None in lengths else [length or 0 for length in lengths]


class Evener:
    """Stands between one rank's batches and its training loop."""

    def __init__(
        self, plan: Plan, run: Run, ranks: Ranks, mode: str, borrow: Callable[[], Any]
    ) -> None:
        self._plan, self._share, self._mode, self._borrow = plan, ranks.share, mode, borrow
        self._start = sum(at[1] for at in (run.terms.starts or {}).values())
        self._steps: int | None = None
        self._ballot: Ballot | None = None
        self._filler, self._fills = END, 0
        if mode == "allow" or ranks.share.of == 1:
            return
        lengths = counts(plan, run)
        if lengths is None and ranks.members is None:
            raise RuntimeError(
                "The ranks cannot take equal steps: their numbers of batches are not known ahead, "
                "and there is no process group to agree through. Pass shard=True or a process "
                'group after init_process_group(), or pass uneven="allow".'
            )
        if plan.evens_itself:
            return
        if lengths is None:
            timeout = ranks.timeout or run.host.settings.timeout
            self._ballot = Ballot(ranks.members or (), (plan.fingerprint, run.terms.epoch), timeout)
        elif max(lengths) < ENDLESS:
            self._steps = max(lengths) if mode == "pad" else min(lengths)
            if not run.terms.starts:
                self._warn(abs(self._steps - lengths[ranks.share.part]))

    def next(self, items: Iterator[Any], step: int) -> tuple[Any, int | None]:
        """The batch for this step or END, and its real rows if some are padding."""
        item = next(items, END)
        while item is SKIPPED and (self._mode == "allow" or self._share.of == 1):
            item = next(items, END)
        if not self._goes_on(item is not END, step):
            if item is not END:
                self._drop(items)
            elif self._ballot:
                self._warn(self._fills)
            return END, None
        if item is END or item is SKIPPED:
            self._fills += 1
            if self._filler is END:
                self._filler = self._borrow()
            return (END, None) if self._filler is END else (copy.deepcopy(self._filler), 0)
        if not self._plan.repeatable and (self._ballot or self._steps):
            self._filler = item
        return item, None

    def real_rows(self, reach: Reach) -> int | None:
        """Whether the sharding point has just made up a short share with a repeated sample."""
        if (point := self._plan.padded) is None or not (at := reach.get(str(point._number))):
            return None
        if not 0 < (at[1] - self._start) % self._share.of <= self._share.part:
            return None
        return ALL_BUT_ONE if self._plan.batches_shares else 0

    def _goes_on(self, has_batch: bool, step: int) -> bool:
        if self._ballot:
            # Nobody waits at the first step, so that a lone rank may peek at a batch.
            going = self._ballot.goes_on(has_batch, self._mode == "drop" and step > 0, step)
            if not going:
                self._ballot.close()
            return going
        if self._steps is None:
            return has_batch
        if has_batch and step >= self._steps and self._mode == "pad":
            raise RuntimeError(
                f"A source yields more than its len() says, so the ranks cannot keep to the "
                f"{self._steps} steps worked out from it. Correct its __len__, or remove it."
            )
        return step < self._steps

    def _drop(self, items: Iterator[Any]) -> None:
        if self._ballot:
            deadline, dropped = perf_counter() + 1, 1
            for _ in islice(items, 10_000):
                dropped += 1
                if perf_counter() > deadline:
                    return self._warn(dropped, "at least ")
            self._warn(dropped)

    def _warn(self, batches: int, bound: str = "") -> None:
        if batches > 1:
            verb = "pads with" if self._mode == "pad" else "drops"
            announce(
                "warning",
                f"To keep in step, rank {self._share.part} {verb} {bound}{batches} batches in "
                "this epoch. Shuffle before filtering, or use more and smaller files, to balance "
                "the ranks.",
            )
