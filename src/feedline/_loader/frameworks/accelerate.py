"""Accelerate, and so the transformers Trainer, build a stock loader from a loader's attributes.

That is left alone where it gives the right data. Otherwise `prepare` gets the loader itself back,
which then does what Accelerate expects of its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from feedline._engine.notices import announce
from feedline._loader.evening import _rows, valid
from feedline._loader.frameworks import skipping
from feedline._loader.frameworks.splits import may_split, splits_itself
from feedline._loader.frameworks.stack import called_from, runs
from feedline._loader.ranks import ranks_of, shared_seed
from feedline._pipes.base import Pipe
from feedline._pipes.foreign import mentions
from feedline._pipes.run import world

if TYPE_CHECKING:
    from feedline._loader.loader import DataLoader

#: The options that a stock loader would ignore, with their defaults.
_OPTIONS = {
    "seed": None,
    "shard": None,
    "uneven": None,
    "executor": "process",
    "lanes": None,
    "replicate": None,
    "on_error": "raise",
    "device": None,
    "output": "torch",
}


def answers(loader: DataLoader[Any], name: str, caller: FrameType) -> dict[str, Any]:
    if name == "_is_accelerate_prepared" and runs(caller, "Accelerator.prepare_data_loader"):
        return {name: _keeps(loader, caller.f_locals["self"])}
    if runs(caller, "prepare_data_loader"):
        return _as_stock(loader, name)
    if runs(caller, "skip_first_batches"):
        return skipping.stock_attributes(loader, caller.f_locals.get("num_batches", 0))
    # This makes `save_state` and `load_state` take the loader's position along.
    return {"use_stateful_dataloader": True}


def _needs_own_engine(loader: DataLoader[Any]) -> bool:
    chosen = any(getattr(loader, name) != default for name, default in _OPTIONS.items())
    return chosen or isinstance(loader.dataset, Pipe) or splits_itself(loader) or may_split(loader)


def _keeps(loader: DataLoader[Any], accelerator: Any) -> bool:
    several = accelerator.num_processes > 1
    if several and not _needs_own_engine(loader):
        return False
    if several and accelerator.split_batches:
        raise ValueError(
            "This feedline loader gives each rank whole batches, which split_batches=True does "
            "not expect. Turn that off, and divide the batch size by the number of processes."
        )
    if several and loader.shard is None and not splits_itself(loader):
        _check_splittable(loader, accelerator)
        loader.shard = True
    places = accelerator.device_placement and accelerator.device.type not in ("cpu", "xla")
    if places and loader.device is None and loader.output == "torch":
        loader.device = accelerator.device
    loader._prepared = Prepared(accelerator.gradient_state)
    accelerator.gather_for_metrics = partial(_gather_real, accelerator)
    return True


def _check_splittable(loader: DataLoader[Any], accelerator: Any) -> None:
    if may_split(loader):
        raise ValueError(
            f"{type(loader.dataset).__name__} refers to a rank, so it may already give each rank "
            "its own share. Pass shard=False to the loader if it does, or shard=True if not."
        )
    if accelerator._prepare_device_mesh() is not None or world().of != accelerator.num_processes:
        raise ValueError(
            "In this job, feedline cannot tell which ranks should read different data. Pass "
            "shard=(data-parallel rank, data-parallel size) to the loader."
        )


def _as_stock(loader: DataLoader[Any], name: str) -> dict[str, Any]:
    if name == "dataset" and not loader._replaced:
        if _needs_own_engine(loader):
            raise TypeError(
                "prepare_data_loader() would replace this feedline loader with one that reads "
                "other data. Use accelerator.prepare(loader), which keeps it."
            )
        loader._replaced = True
        announce("log", "Accelerate replaces this loader with torch's. Pass shard=True to keep it.")
    # torch gives each worker a whole copy, which repeats a stream that does not split itself.
    stream = name == "num_workers" and isinstance(loader.dataset, IterableDataset)
    if stream and not mentions(loader.dataset, {"get_worker_info"}):
        return {name: min(1, loader.num_workers)}
    return {}


def check_not_replaced(loader: DataLoader[Any]) -> None:
    if loader._replaced and loader._epochs.record is None:
        raise RuntimeError(
            "accelerator.prepare() has replaced this loader with torch's, so its state does not "
            "follow training. Pass shard=True to the loader, and prepare() keeps it."
        )


class Prepared:
    """Stands for the loader in Accelerate's record of the loops that are running."""

    end_of_dataloader = False
    #: Accelerate would cut the last gathered batch to this. Our padding may be anywhere in it.
    remainder = 0

    def __init__(self, gradient_state: Any) -> None:
        self._gradient_state = gradient_state
        self.ahead = 0
        #: The batch that the program has.
        self.batch: Any = None

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.ahead = 0
        return self._followed(batches)

    def _followed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Gradients are applied at an epoch's last batch, which only reading ahead can tell."""
        accumulates = self._gradient_state.num_steps > 1
        waiting = deque(islice(batches, 1))
        self.end_of_dataloader = False
        self._gradient_state._add_dataloader(self)
        try:
            while waiting:
                self.batch = waiting[0]
                if accumulates:
                    waiting.extend(islice(batches, 1))
                    self.ahead, self.end_of_dataloader = 1, len(waiting) == 1
                yield waiting.popleft()
                if not accumulates:
                    waiting.extend(islice(batches, 1))
            self.ahead = 0
        finally:
            self.batch = None
            self._gradient_state._remove_dataloader(self)


def _gather_real(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """`gather_for_metrics`, which leaves out the rows that pad."""
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    reading, utils = accelerator.gradient_state.active_dataloader, import_module("accelerate.utils")
    if not isinstance(reading, Prepared):
        return gathered
    counts = utils.gather_object([(valid(reading.batch), _rows(reading.batch))])
    real = [row < good for good, rows in counts for row in range(rows)]
    if all(real):
        return gathered
    listed = isinstance(gathered, list) and len(gathered) == len(real)
    if listed and (use_gather_object or not torch.is_tensor(gathered[0])):
        return [item for item, keep in zip(gathered, real, strict=True) if keep]

    def trimmed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[real] if tensor.shape[:1] == (len(real),) else tensor

    return utils.recursively_apply(trimmed, gathered)


def _epoch_setter(pipe: Pipe[Any]) -> Callable[[int], None] | None:
    """Accelerate resumes a pipe under torch's loader by skipping, and may split it by position.

    Both need an order that follows from the epoch alone, so for Accelerate a pipe has `set_epoch`.
    """
    owners = ("DataLoaderShard", "DataLoaderDispatcher", "IterableDatasetShard")
    if not called_from(("accelerate",), *(f"{owner}.set_epoch" for owner in owners)):
        return None
    seed = shared_seed(ranks_of(True)) if world().of > 1 else torch.initial_seed()
    return lambda epoch: vars(pipe).update(_foreign_epoch=(seed, epoch))


Pipe._epoch_setter = _epoch_setter
