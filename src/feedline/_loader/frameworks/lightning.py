"""Lightning injects a sampler, reads ahead, and restores a loader's state only at times."""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from feedline._loader.draws import Draws
from feedline._loader.frameworks.stack import LIGHTNING, called_from

if TYPE_CHECKING:
    from feedline._loader.loader import DataLoader


def answers(loader: DataLoader[Any], name: str, caller: FrameType) -> dict[str, Any]:
    """A loader that splits its data itself seems to have the sampler that would be injected."""
    asks = caller.f_code.co_name == "_requires_distributed_sampler"
    if asks and name == "sampler" and loader.shard:
        trainer = getattr(caller.f_locals.get("self"), "trainer", None)
        if not getattr(trainer, "predicting", False):
            return {name: DistributedSampler(range(0), 1, 0)}  # type: ignore[arg-type]
    return {}


def splits_predictions(batch_sampler: Any) -> bool:
    """Whether Lightning is splitting the data itself, to know which sample each prediction is."""
    injected = isinstance(getattr(batch_sampler, "sampler", None), DistributedSampler)
    return injected and type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


@dataclass(frozen=True, slots=True)
class Fit:
    """The last pass that Lightning's training loop started."""

    fetcher: weakref.ref[Any]
    epoch: int
    #: How many batches the loop had taken in all by then.
    steps: int


def held(loader: DataLoader[Any]) -> int:
    fetcher = loader._fit and loader._fit.fetcher()
    return len(getattr(fetcher, "batches", ()))


def begin_pass(loader: DataLoader[Any]) -> None:
    """Choose the epoch, if Lightning's training loop is starting one."""
    fetching = called_from(LIGHTNING, "_DataFetcher.__iter__", "_DataFetcher.__next__")
    if fetching is None or fetching.f_code.co_name != "__iter__":
        return
    fetcher, epochs, last = fetching.f_locals["self"], loader._epochs, loader._fit
    fitting = called_from(LIGHTNING, "_FitLoop.run", "_FitLoop.setup_data")
    loop = fitting and fitting.f_locals["self"]
    if loop is None or loop._data_fetcher is not fetcher:  # It may be validating.
        return
    counted, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    number, steps = counted.processed, batches.total.ready
    if last is None or last.fetcher() is not fetcher:
        # A checkpoint made on the last batch is from before Lightning counts the epoch.
        number += batches.is_last_batch and counted.started > number
        epoch = _first_epoch(loader, loop, number)
    elif steps == last.steps:
        epoch = last.epoch  # That pass was only read ahead, and never trained on.
    else:
        epoch = max(epochs.upcoming, last.epoch + 1)
    if not epochs.explicit:
        epochs.lag = number - epoch
        epochs.set(epoch)
    loader._fit = Fit(weakref.ref(fetcher), epochs.upcoming, steps)


def _first_epoch(loader: DataLoader[Any], loop: Any, number: int) -> int:
    epochs, combined = loader._epochs, loop._combined_loader
    if epochs.restored is None and loop.is_resuming and loop._combined_loader_states_to_load:
        # After a whole epoch, Lightning loads no state, and lets the program change its data.
        stateful = [one for one in combined.flattened if hasattr(one, "load_state_dict")]
        for one, state in zip(stateful, loop._combined_loader_states_to_load, strict=False):
            if one is loader:
                with suppress(ValueError):
                    loader.load_state_dict(state)
    if (restored := epochs.restored) is None:
        return max(number, epochs.upcoming)
    progress = restored.body["pass"]
    unfinished = progress and progress["step"]
    if unfinished and (loop.epoch_loop.batch_progress.is_last_batch or not loop.restarting):
        # It never asks for the end of a pass. The next goes on from the draws of this one.
        Draws(loader._recipe(), epochs, restored.epoch, progress["draws"])
        return restored.epoch + 1
    return restored.epoch
