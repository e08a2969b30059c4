"""Contenders that several rows share, and the settings that each is tried at."""

import itertools
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks.spec import CORES, Contender, Job, Loader, Role, Setting

INLINE: Setting = {"num_workers": 0}
PROCESSES: Setting = {"num_workers": CORES, "persistent_workers": True}
THREADS: Setting = {**PROCESSES, "executor": "thread"}
AUTO: Setting = {"num_workers": "auto", "persistent_workers": True}


@dataclass
class Passes:
    """A loader whose every pass is what `start()` returns."""

    start: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.start())


def epochs_of(endless: Iterable[Any], batches: int) -> Loader:
    """Cuts a repeating stream into epochs, which spares a peer from restarting its workers."""
    stream = iter(endless)
    return Passes(lambda: itertools.islice(stream, batches))


_work: Any = None


def _adopt(work: Any) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)


def _run(indices: range) -> Any:
    _work(indices)
    return np.zeros((len(indices), 3, 1, 1)), [0] * len(indices)


def on_every_core(work: Callable[[range], object], samples: int, step: int) -> Loader:
    """The limit for any loader: every core calls `work`, and none of its results is sent."""
    pool = multiprocessing.get_context("fork").Pool(CORES, _adopt, (work,))
    parts = [range(samples)[start : start + step] for start in range(0, samples, step)]
    return Passes(lambda: pool.imap_unordered(_run, parts))


def ours(
    build: Callable[..., Loader],
    settings: Sequence[Setting] = (INLINE, PROCESSES, THREADS),
    needs: tuple[str, ...] = (),
    setup: Callable[[Job], Any] | None = None,
) -> list[Contender]:
    """feedline at its best fixed setting, and with num_workers="auto"."""
    needs = ("feedline", *needs)
    return [
        Contender("feedline", Role.OURS, build, settings, needs, setup),
        Contender("feedline auto", Role.AUTO, build, [AUTO], needs, setup),
    ]


def feedline_loader(job: Job, dataset: Any, **setting: Any) -> Loader:
    import feedline as fl

    return fl.DataLoader(dataset, batch_size=job.shape.batch, shuffle=True, **setting)


def torch_loader(job: Job, dataset: Any, **setting: Any) -> Loader:
    return torch.utils.data.DataLoader(dataset, batch_size=job.shape.batch, shuffle=True, **setting)


def _fetch(dataset: Any, indices: list[int]) -> Any:
    return default_collate([dataset[index] for index in indices])


def _index_batches(job: Job, dataset: Any) -> tuple[Iterator[list[int]], int]:
    """Drawn with NumPy: nodes can hang if it forks while its reader is in torch's generator."""
    rng, starts = np.random.default_rng(0), range(0, len(dataset), job.shape.batch)
    orders = map(rng.permutation, itertools.repeat(len(dataset)))
    batches = (order[at : at + job.shape.batch].tolist() for order in orders for at in starts)
    return batches, len(starts)


# These three fetch and collate a whole batch as one task, which is their cheapest form. With
# threads of their own, they do better without torch's.


def _nodes_loader(job: Job, dataset: Any, workers: int, method: Any = "thread") -> Loader:
    from torchdata import nodes

    torch.set_num_threads(1 if workers else CORES)
    indices, batches = _index_batches(job, dataset)
    source, fetch = nodes.IterableWrapper(indices), partial(_fetch, dataset)
    mapper = nodes.ParallelMapper(source, fetch, workers, method=method)
    return epochs_of(nodes.Loader(mapper), batches)


def _spdl_loader(job: Job, dataset: Any, threads: int) -> Loader:
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    indices, batches = _index_batches(job, dataset)
    pipeline = (
        PipelineBuilder()
        .add_source(indices)
        .pipe(partial(_fetch, dataset), concurrency=threads, output_order="input")
        .add_sink(2 * threads)
        .build(num_threads=threads, use_thread_output_queue=True)
    )
    pipeline.start()
    return epochs_of(pipeline, batches)


def _grain_loader(job: Job, dataset: Any, threads: int = 0, processes: int = 0) -> Loader:
    import grain

    torch.set_num_threads(1 if threads else CORES)
    batches = grain.MapDataset.source(dataset).shuffle(seed=0).batch(job.shape.batch).repeat()
    stream = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    return epochs_of(stream, math.ceil(len(dataset) / job.shape.batch))


def torch_peer(name: str = "torch", **options: Any) -> Contender:
    return Contender(name, Role.PEER, torch_loader, [INLINE, PROCESSES], **options)


def nodes_peer(needs: tuple[str, ...] = (), **options: Any) -> Contender:
    settings = [{"workers": 0}, {"workers": CORES}, {"workers": CORES, "method": "process"}]
    needs = ("torchdata.nodes", *needs)
    return Contender("nodes", Role.PEER, _nodes_loader, settings, needs, **options)


def spdl_peer(needs: tuple[str, ...] = (), **options: Any) -> Contender:
    settings = [{"threads": 1}, {"threads": CORES}]
    return Contender(
        "SPDL", Role.PEER, _spdl_loader, settings, ("spdl.pipeline", *needs), **options
    )


def grain_peer(processes: bool = False, needs: tuple[str, ...] = (), **options: Any) -> Contender:
    """Grain's processes take seconds to start, so they are tried only on rows that could gain."""
    settings = [{"threads": 0}, {"threads": CORES}] + [{"processes": CORES}] * processes
    return Contender("Grain", Role.PEER, _grain_loader, settings, ("grain", *needs), **options)


def scratch(job: Job) -> str:
    """An empty folder for a peer's cache."""
    return tempfile.mkdtemp(dir=job.folder)
