"""Run by torchrun. Each rank writes what it was given to a file."""

import json
import random
import sys
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import feedline as fl
from feedline.dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from feedline.dataloader2.graph import apply_sharding
from feedline.dataloader2.random import dist_share_seed
from feedline.datapipes.iter import IterableWrapper, PrefetchTimeoutError


def in_step(items):
    """A rank that took another number of steps would hang here."""
    taken = []
    for item in items:
        taken.append(item)
        dist.all_reduce(torch.ones(1))
    return taken


def with_draw(item):
    return item, random.random()


def own_filter(pipe, info):
    return apply_sharding(pipe.sharding_filter(), info.num_workers, info.worker_id)


def service(workers, init=None):
    if not workers and init is None:
        return DistributedReadingService(60)
    processes = MultiProcessingReadingService(workers, worker_init_fn=init)
    return SequentialReadingService(DistributedReadingService(60), processes)


def epochs(pipe, workers, init=None):
    with DataLoader2(pipe.map(with_draw), reading_service=service(workers, init)) as loader:
        unseeded = in_step(loader)
        loader.seed(7)
        items = iter(loader)
        head, state, rest = in_step(islice(items, 3)), loader.state_dict(), in_step(items)
        following = in_step(loader)
        loader.seed(7)
        again = in_step(loader)
    with DataLoader2.from_state(state, service(0 if workers else 2, init)) as loader:
        resumed = [head + in_step(loader), in_step(loader)]
    return {"epochs": [unseeded, head + rest, following], "again": again, "resumed": resumed}


def through_checkpoint(pipe, folder):
    loader = DataLoader2(pipe, reading_service=service(0))
    items = iter(loader)
    in_step(islice(items, 3))
    dcp.save({"data": loader}, checkpoint_id=folder)
    resumed = DataLoader2(pipe, reading_service=service(0))
    dcp.load({"data": resumed}, checkpoint_id=folder)
    return [in_step(items), in_step(resumed)]


def times_out(iterable):
    try:
        list(iterable)
    except PrefetchTimeoutError as error:
        return str(error)
    return None


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    numbers = IterableWrapper(range(41)).shuffle()
    theirs = torch.utils.data.datapipes.iter.IterableWrapper(range(41)).shuffle()
    results = {
        "filter": epochs(numbers.sharding_filter(), 0),
        "filter on workers": epochs(numbers.sharding_filter(), 2),
        "no point": epochs(numbers, 2),
        "dispatch": epochs(numbers.sharding_filter().sharding_round_robin_dispatch(), 2),
        "dispatch alone": epochs(numbers.sharding_round_robin_dispatch(), 2),
        "unknown length": epochs(numbers.sharding_filter().filter(lambda x: True), 2),
        "hook": epochs(numbers, 2, own_filter),
        "torch": epochs(theirs.sharding_filter(), 2),
        "torch, no point": epochs(theirs, 2),
        "checkpoint": through_checkpoint(numbers.sharding_filter().filter(bool), folder / "dcp"),
        "seed": dist_share_seed(2**63 + rank),
    }
    uneven = IterableWrapper(range(3 + 2 * rank)).fullsync()
    next(iter(uneven))
    results["plain"] = [in_step(uneven), in_step(IterableWrapper(range(rank)).fullsync())]
    results["unsplit"] = in_step(fl.DataLoader(uneven, None, shard=False, num_workers=2))
    split = IterableWrapper(range(7)).sharding_filter().fullsync()
    results["split"] = in_step(fl.DataLoader(split, None))
    if rank == 0:
        hasty = DataLoader2(numbers, reading_service=DistributedReadingService(0.05))
        results["alone"] = [times_out(numbers.fullsync(0.05)), times_out(hasty)]
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
