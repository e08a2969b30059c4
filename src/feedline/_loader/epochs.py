"""Counting epochs, and keeping step with users' objects that have a `set_epoch`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from feedline._pipes.run import Failure
from feedline._pipes.sources import CONTAINERS
from feedline._plan.datasets import DatasetPlanner
from feedline._random.owned import attributes, code_names

if TYPE_CHECKING:
    from feedline._loader.state import Record, Saved

_WITHOUT_EPOCHS = {type(None), RandomSampler, SequentialSampler, *CONTAINERS}


class Told(int):
    """An epoch that a loader set. Any other value in its place was set by the program."""

    def __deepcopy__(self, memo: Any) -> int:
        return int(self)


torch.serialization.add_safe_globals([Told])


class Follower:
    """A sampler or dataset with a `set_epoch`."""

    def __init__(self, target: Any, samples: bool) -> None:
        self.target = target
        #: Whether it is a sampler, which the workers do not have.
        self.samples = samples
        held = attributes(target)
        code = getattr(type(target).set_epoch, "__code__", None)
        names = (name for name in (code_names(code) if code else ()) if "epoch" in name.lower())
        #: Where it keeps the epoch. Without that, a call by the program cannot be noticed.
        self.attribute = next((name for name in names if isinstance(held.get(name), int)), None)
        if isinstance(getattr(target, "epoch", None), int):
            self.attribute = "epoch"
        self._told, self._sticks = 0, False

    def set_by_program(self) -> int | None:
        value = getattr(self.target, self.attribute) if self.attribute else None
        if not isinstance(value, int) or isinstance(value, Told) or value < 0:
            return None
        return value if self._sticks or value != self._told else None

    def set_epoch(self, epoch: int) -> None:
        self.target.set_epoch(Told(epoch))
        self._told = epoch
        self._sticks = isinstance(getattr(self.target, self.attribute or "", None), Told)


def followers_of(samplers: Iterable[Any], readers: Iterable[Any]) -> list[Follower]:
    found = {
        id(target): Follower(target, samples)
        for samples, roots in ((True, samplers), (False, readers))
        for root in roots
        for target in _with_set_epoch(root)
    }
    return list(found.values())


def _with_set_epoch(value: Any, depth: int = 4) -> Iterator[Any]:
    """The outermost objects that have one, through wrappers such as `Subset` and `BatchSampler`."""
    if type(value) is BatchSampler:
        value = value.sampler
    if type(value) in _WITHOUT_EPOCHS:
        return
    if hasattr(type(value), "set_epoch"):
        yield value
    elif depth:
        held = attributes(value)
        members = held.get("datasets")
        members = members.values() if isinstance(members, dict) else members
        members = members if isinstance(members, list | tuple | type({}.values())) else ()
        for inner in (held.get("dataset"), held.get("sampler"), *members):
            yield from _with_set_epoch(inner, depth - 1)


@dataclass
class Epochs:
    """All that a loader remembers from one pass to the next."""

    #: The `seed` option, or the seed that the ranks share. None where each pass draws its own.
    seed: int | None
    #: Whether later passes keep the first one's base seed, as persistent workers do.
    keeps_base: bool
    followers: list[Follower]
    #: Whether `seed` is that of one pass, given anew before each, as DataLoader2 does.
    given: bool = False
    upcoming: int = 0
    base: int | None = None
    #: How many passes have been made on the kept base seed.
    reuses: int = 0
    #: The number of lanes of a restored state, and what was learnt of an iterable dataset.
    lanes: int | None = None
    replicate: bool | None = None
    #: Stand-ins for persistent workers' datasets, after a resume without workers.
    replicas: dict[int, Any] = field(default_factory=dict)
    #: Whether the program has called the loader's own `set_epoch`.
    explicit: bool = False
    #: How far a framework's count of epochs, which it sets on the sampler, is ahead of this one.
    lag: int = 0
    #: A loaded state that no pass has used yet, and the last pass.
    restored: Saved | None = None
    record: Record | None = None
    #: See `state.leftover`.
    previous: dict[str, Any] | None = None
    planner: DatasetPlanner = field(default_factory=DatasetPlanner)
    #: The samples skipped in the last pass.
    errors: dict[Any, Any] = field(default_factory=dict)

    def set(self, epoch: int) -> None:
        if self.restored is not None and self.restored.epoch != epoch:
            self.restored = None
        if self.record is not None and (self.record.epoch != epoch or self.record.closed):
            self.record = None
        self.upcoming = epoch
        self.tell(epoch)

    def restore(self, saved: Saved) -> None:
        body, progress = saved.body, saved.body["pass"]
        self.seed, self.base, self.reuses = body["seed"], body["base"], body["reuses"]
        self.keeps_base, self.lanes = body["keeps_base"], body["lanes"]
        self.previous = body["previous"]
        self.restored, self.record, self.replicas = saved, None, {}
        failures = map(Failure._make, progress["errors"] if progress else ())
        self.errors = {(failure.sample, failure.stage): failure for failure in failures}
        self.set(saved.epoch)

    def detached(self) -> Epochs:
        """For a copy of the loader."""
        return replace(self, record=None, planner=DatasetPlanner())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "record": None}

    def sync(self) -> None:
        """Take over an epoch that the program has set on the sampler or dataset."""
        for follower in self.followers:
            if (epoch := follower.set_by_program()) is not None:
                self.set(max(0, epoch - self.lag))
                return

    def told(self) -> list[Follower]:
        """Those that can be given an epoch without overriding one of the program's."""
        return [one for one in self.followers if one.attribute or self.explicit]

    def tell(self, epoch: int) -> None:
        for follower in self.told():
            follower.set_epoch(epoch)
