"""Composed pipelines: the cost of an operator, of waiting, and of uneven work."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.rows.loaders import INLINE, PROCESSES, Passes, ours
from benchmarks.spec import CORES, Contender, Job, Loader, Role, Row
from benchmarks.targets import faster, near_ideal


def increment(number: int) -> int:
    return number + 1


def double(number: int) -> int:
    return number * 2


def not_a_third(number: int) -> bool:
    return number % 3 != 0


def chained(job: Job, source: Any) -> Any:
    return source.map(increment).map(double).filter(not_a_third).batch(job.shape.batch)


def chain_feedline(job: Job, numbers: range, **setting: Any) -> Loader:
    import feedline as fl

    return fl.DataLoader(chained(job, fl.pipe(numbers)), **setting)


def chain_datapipes(job: Job, numbers: range) -> Any:
    from torch.utils.data.datapipes.iter import IterableWrapper

    return chained(job, IterableWrapper(numbers))


def chain_grain(job: Job, numbers: range) -> Any:
    import grain

    source = grain.MapDataset.range(len(numbers))
    return chained(job, source.to_iter_dataset(grain.ReadOptions(0, 0)))


def chain_nodes(job: Job, numbers: range) -> Any:
    from torchdata import nodes

    mapped = nodes.Mapper(nodes.Mapper(nodes.IterableWrapper(numbers), increment), double)

    def kept() -> Any:  # torchdata 0.11 has no filter node.
        mapped.reset()
        return filter(not_a_third, mapped)

    batches = nodes.Batcher(nodes.IterableWrapper(Passes(kept)), job.shape.batch, drop_last=False)
    return nodes.Loader(batches)


def wait(seconds: float, number: int) -> int:
    time.sleep(seconds)
    return number


def slow_read(job: Job) -> Callable[[int], int]:
    return partial(wait, job.shape.wait_ms / 1000)


def slow_feedline(job: Job, numbers: range, **setting: Any) -> Loader:
    import feedline as fl

    reads = fl.pipe(numbers).map(slow_read(job), concurrency=job.shape.concurrency)
    return fl.DataLoader(reads.batch(job.shape.batch).collate(), **setting)


def slow_grain(job: Job, numbers: range) -> Any:
    import grain

    reads = grain.MapDataset.range(len(numbers)).map(slow_read(job))
    return reads.to_iter_dataset(grain.ReadOptions(job.shape.concurrency)).batch(job.shape.batch)


def slow_nodes(job: Job, numbers: range) -> Any:
    from torchdata import nodes

    source = nodes.IterableWrapper(numbers)
    reads = nodes.ParallelMapper(source, slow_read(job), job.shape.concurrency)
    return nodes.Loader(nodes.Batcher(reads, job.shape.batch, drop_last=False))


def seconds_of_work(shape: Any, index: int) -> float:
    # The multiplier scatters the slow samples, so that no rotation of workers lines up with them.
    slow = (index * 2_654_435_761 >> 12) % shape.one_in == 0
    return float(shape.work_ms / 1000 * (shape.slowdown if slow else 1))


class Uneven(torch.utils.data.Dataset[int]):
    """Each sample burns a set amount of CPU time."""

    def __init__(self, job: Job) -> None:
        self.shape = job.shape

    def __len__(self) -> int:
        return int(self.shape.samples)

    def __getitem__(self, index: int) -> int:
        done = time.thread_time() + seconds_of_work(self.shape, index)
        while time.thread_time() < done:
            pass
        return index


def uneven_feedline(job: Job, dataset: Uneven, **setting: Any) -> Loader:
    import feedline as fl

    setting = {"num_workers": job.shape.workers, **setting}
    return fl.DataLoader(fl.pipe(dataset).batch(job.shape.batch).collate(), **setting)


def uneven_torch(job: Job, dataset: Uneven, **setting: Any) -> Loader:
    workers = job.shape.workers
    return torch.utils.data.DataLoader(
        dataset, job.shape.batch, num_workers=workers, persistent_workers=True, **setting
    )


def uneven_ideal(shape: Any) -> float:
    return sum(seconds_of_work(shape, index) for index in range(shape.samples)) / int(shape.workers)


def numbers(job: Job) -> range:
    return range(job.shape.samples)


ROWS = [
    Row(
        "chain",
        "two cheap maps and a filter on integers",
        {"samples": 300_000, "batch": 64},
        [
            *ours(chain_feedline, [INLINE, PROCESSES]),
            Contender("nodes", Role.PEER, chain_nodes, needs=("torchdata.nodes",)),
            Contender("Grain", Role.PEER, chain_grain, needs=("grain",), quick=False),
            Contender("DataPipes", Role.PEER, chain_datapipes),
        ],
        faster(3),
        setup=numbers,
        ordered=True,
    ),
    Row(
        "slow reads",
        "reads that wait, many in flight at once",
        {"samples": 2560, "wait_ms": 20.0, "concurrency": 64, "batch": 32},
        [
            # One process, so that `concurrency` is the number of reads in flight in all.
            *ours(slow_feedline, [INLINE]),
            Contender("nodes", Role.PEER, slow_nodes, needs=("torchdata.nodes",), quick=False),
            Contender("Grain", Role.PEER, slow_grain, needs=("grain",), quick=False),
        ],
        near_ideal(0.9, lambda shape: shape.samples * shape.wait_ms / 1000 / shape.concurrency),
        setup=numbers,
        ordered=True,
    ),
    Row(
        "stragglers",
        "a few samples are far slower than the rest, and order is kept",
        {
            "samples": 2500 * min(CORES, 4),
            "work_ms": 0.2,
            "one_in": 100,
            "slowdown": 100,
            "workers": min(CORES, 4),
            "batch": 16,
        },
        [
            *ours(uneven_feedline, [{"persistent_workers": True}]),
            Contender(
                "torch",
                Role.PEER,
                uneven_torch,
                [{"prefetch_factor": 2}, {"prefetch_factor": 32}],
                quick=False,
            ),
        ],
        near_ideal(0.9, uneven_ideal),
        setup=Uneven,
        ordered=True,
    ),
]
