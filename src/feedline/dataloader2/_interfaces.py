"""What a reading service is, and several of them as one."""

from __future__ import annotations

import inspect
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from feedline.dataloader2._seeds import SeedGenerator

Rewrite = Callable[[Any], Any]


class ReadingServiceInterface(ABC):
    """Decides how a DataLoader2 runs its pipe. The loader works with a copy of the service."""

    @abstractmethod
    def initialize(self, datapipe: Any) -> Any:
        """Called before the first epoch. Returns the pipe, or any iterable, to read instead."""

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: Rewrite | None = None
    ) -> Rewrite | None:
        """Called before each epoch. May return a function that rewrites the pipe for that epoch.

        `iter_reset_fn` is what the service before it returned, in a `SequentialReadingService`.
        """
        return iter_reset_fn

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called after each epoch, also one that was abandoned."""

    def finalize(self) -> None:  # noqa: B027
        """Called at shutdown."""


class CheckpointableReadingServiceInterface(ReadingServiceInterface):
    """A service that saves and restores the position by itself."""

    @abstractmethod
    def checkpoint(self) -> bytes:
        """Its part of `DataLoader2.state_dict()`."""

    @abstractmethod
    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        """Called in the place of `initialize`, with what `checkpoint` returned."""


class SequentialReadingService(CheckpointableReadingServiceInterface):
    """Several services, each reading what the one before returns. They end in reverse order."""

    def __init__(self, *reading_services: ReadingServiceInterface) -> None:
        self.reading_services = reading_services

    def initialize(self, datapipe: Any) -> Any:
        for service in self.reading_services:
            datapipe = service.initialize(datapipe)
        return datapipe

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: Rewrite | None = None
    ) -> Rewrite | None:
        for service in self.reading_services:
            iter_reset_fn = begin_epoch(service, seed_generator, iter_reset_fn)
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize_iteration()

    def finalize(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize()

    def checkpoint(self) -> bytes:
        return pickle.dumps([checkpoint_of(service) for service in self.reading_services])

    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        states = pickle.loads(serialized_state)
        if len(states) != len(self.reading_services):
            raise ValueError(
                f"The state was saved with {len(states)} reading services, but there are "
                f"{len(self.reading_services)}. Restore it with the same sequence."
            )
        for service, state in zip(self.reading_services, states, strict=True):
            datapipe = start(service, datapipe, state)
        return datapipe


def includes(service: Any, kind: type) -> bool:
    if type(service) is SequentialReadingService:
        return any(includes(member, kind) for member in service.reading_services)
    return isinstance(service, kind)


def checkpoints(service: Any) -> bool:
    """Whether a service, or one in a sequence, keeps the position by itself."""
    return includes(service, CheckpointableReadingServiceInterface)


def checkpoint_of(service: Any) -> bytes | None:
    return service.checkpoint() if checkpoints(service) else None


def check_restores(service: Any, state: bytes | None) -> None:
    if state is not None and not isinstance(service, CheckpointableReadingServiceInterface):
        raise TypeError(
            f"Cannot restore from non-checkpointable reading service {service!r}: the state was "
            "saved by a checkpointable one. Pass a service of that kind."
        )


def start(service: Any, datapipe: Any, state: bytes | None) -> Any:
    check_restores(service, state)
    result = service.initialize(datapipe) if state is None else service.restore(datapipe, state)
    if result is None:
        raise TypeError(f"{type(service).__name__} returned None in the place of a pipe.")
    return result


def begin_epoch(service: Any, seeds: SeedGenerator, earlier: Rewrite | None) -> Rewrite | None:
    """Call `initialize_iteration`, which may take the seed generator alone."""
    begin = service.initialize_iteration
    if earlier is not None and len(inspect.signature(begin).parameters) > 1:
        return begin(seeds, earlier)  # type: ignore[no-any-return]
    own: Rewrite | None = begin(seeds)
    if own is None or earlier is None:
        return own or earlier
    return lambda datapipe: own(earlier(datapipe))
