"""Lightning injects a sampler, reads ahead, and restores a loader's state only at times."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from feedline._loader.draws import Draws
from feedline._loader.frameworks.stack import LIGHTNING, called_from
from feedline._loader.state import Mark

if TYPE_CHECKING:
    from feedline._loader.loader import DataLoader


def answers(loader: DataLoader[Any], name: str, caller: FrameType) -> dict[str, Any]:
    if name == "__dict__" and loader._auto:  # It is about to build the loader anew from these.
        return {name: {**vars(loader), "num_workers": "auto"}}
    # A loader that splits its data itself seems to have the sampler that would be injected.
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

    fetcher: Any
    epoch: int
    #: How many batches the loop had taken in all by then. None if the pass was a restored one.
    steps: int | None


def held(loader: DataLoader[Any]) -> int:
    """Lightning reads ahead if it knows no length, and drops that batch when training stops."""
    fit, record = loader._fit, loader._epochs.record
    if fit is None or record is None or Mark(*record.marks[-1]).over:
        return 0
    return getattr(fit.fetcher, "prefetch_batches", 0) if fit.fetcher.length is None else 0


def begin_pass(loader: DataLoader[Any]) -> None:
    """Choose the epoch, if Lightning's training loop is starting one."""
    fetching = called_from(LIGHTNING, "_DataFetcher.__iter__", "_DataFetcher.__next__")
    fitting = fetching and called_from(LIGHTNING, "_FitLoop.run", "_FitLoop.setup_data")
    epochs, last = loader._epochs, loader._fit
    if fetching is None or fitting is None:
        loader._fit = None
        return
    fetcher, loop = fetching.f_locals["self"], fitting.f_locals["self"]
    # It may be validating, or restarting the shorter of two loaders.
    if loop._data_fetcher is not fetcher or fetching.f_code.co_name != "__iter__":
        return
    number, steps = (
        loop.epoch_progress.current.processed,
        loop.epoch_loop.batch_progress.total.ready,
    )
    if last is None or last.fetcher is not fetcher:
        number += _saved_on_last_batch(loop)
        epoch = _first_epoch(loader, loop, number)
    elif steps == last.steps:
        epoch = last.epoch  # That pass was only read ahead, and never trained on.
    else:
        epoch = max(epochs.upcoming, last.epoch + 1)
    if not epochs.explicit:
        epochs.lag = number - epoch
        epochs.set(epoch)
    loader._fit = Fit(fetcher, epochs.upcoming, None if _progress(loader) else steps)


def _saved_on_last_batch(loop: Any) -> bool:
    """Lightning then goes straight on to the next epoch, which it has yet to count."""
    batches = loop.epoch_loop.batch_progress
    return bool(batches.is_last_batch and batches.total.completed < batches.total.processed)


def _progress(loader: DataLoader[Any]) -> Any:
    """The restored pass, if it has begun."""
    progress = loader._epochs.restored and loader._epochs.restored.body["pass"]
    return progress if progress and progress["step"] else None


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
    if (progress := _progress(loader)) and (_saved_on_last_batch(loop) or not loop.restarting):
        # It never asks for the end of a pass. The next goes on from the draws of this one.
        Draws(loader._recipe(), epochs, restored.epoch, progress["draws"])
        return restored.epoch + 1
    return restored.epoch
