"""Scenarios that every rank of a real torchrun job goes through. Each writes what it saw."""

import itertools
import json
import logging
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

import feedline as fl

FOLDER = Path(sys.argv[1])


def in_step(loader, steps=None):
    """The real rows of each batch. The all-reduce hangs unless every rank has a batch."""
    rows = []
    for batch in itertools.islice(loader, steps):
        dist.all_reduce(torch.ones(1))
        rows.append(batch[: fl.valid(batch)].tolist())
    return rows


def lopsided():
    ranks = dist.get_world_size()
    return fl.pipe(range(60)).filter(lambda x: x % ranks == 0 or x % 7 == 0)


def uneven_filter():
    loader = fl.DataLoader(lopsided(), 2, shard=True, num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epochs = [in_step(loader), in_step(loader, 3), in_step(loader)]
    return epochs, [str(warning.message) for warning in caught if "in step" in str(warning.message)]


def dropped():
    return in_step(fl.DataLoader(lopsided(), 2, shard=True, uneven="drop"))


def empty_rank():
    shards = fl.pipe([range(10), range(10, 13), range(0)]).flatmap(lambda shard: shard)
    only_first = fl.pipe(range(12)).filter(lambda x: x % dist.get_world_size() == 0)
    nothing = fl.pipe(range(12)).filter(lambda _: False)
    return [in_step(fl.DataLoader(pipe, 2, shard=True)) for pipe in (shards, only_first, nothing)]


def filtered_shards():
    shards = fl.pipe([range(10), range(10, 13), range(0)]).sharding_filter()
    rows = shards.flatmap(lambda shard: shard).filter(lambda x: x % 4 != 3)
    return [in_step(fl.DataLoader(rows, 2, num_workers=workers)) for workers in (0, 1)]


def peeked():
    pipes = fl.pipe(range(41)).shuffle(), fl.pipe(range(41)).shuffle().filter(lambda x: x >= 0)
    loaders = [fl.DataLoader(pipe, 3, shard=True) for pipe in pipes]
    if dist.get_rank() == 0:
        for loader in loaders:
            next(iter(loader))
    return [in_step(loader) for loader in loaders]


def unset():
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("feedline").addHandler(handler)
    rows = in_step(fl.DataLoader(fl.pipe(range(23)).shuffle().sharding_filter(), 2, num_workers=2))
    try:
        iter(fl.DataLoader(fl.pipe(range(23))))
    except RuntimeError as error:
        return (
            rows,
            records.copy(),
            str(error),
            len(list(fl.DataLoader(fl.pipe(range(23)), shard=False))),
        )


def skipping():
    def make():
        pipe = fl.pipe(range(100)).shuffle().map(lambda x: x + 0 // (x not in (5, 50, 51)))
        return fl.DataLoader(pipe.filter(lambda x: x >= 0), 4, shard=True, on_error="skip")

    first, second = make(), make()
    rows = in_step(first, 5)
    second.load_state_dict(first.state_dict())
    return rows + in_step(second)


def resumed_at_every_step():
    results = []
    for uneven in ("pad", "drop"):
        unbroken = fl.DataLoader(lopsided(), 4, shard=True, uneven=uneven)
        steps = [(batch.tolist(), unbroken.state_dict()) for batch in unbroken]
        for at, (_, state) in enumerate(steps, 1):
            resumed = fl.DataLoader(lopsided(), 4, shard=True, uneven=uneven)
            resumed.load_state_dict(state)
            results.append([batch.tolist() for batch in resumed] == [b for b, _ in steps[at:]])
    return results


def groups():
    """Ranks 0 and 2 are one replica group, and any other rank is one by itself."""
    members = [[0, 2], [1]] if dist.get_world_size() == 3 else [[0], [1]]
    group = [dist.new_group(ranks) for ranks in members][dist.get_rank() == 1]
    pipe = fl.pipe(range(20)).shuffle().filter(lambda x: x >= 0)
    return [x for batch in fl.DataLoader(pipe, 2, shard=group) for x in batch.tolist()]


def training():
    def start():
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        noisy = fl.pipe(range(70)).shuffle().map(lambda x: x / 70 + torch.rand(3))
        pipe = noisy.filter(lambda row: bool(row[0] > 0.5)).shuffle(buffer_size=6)
        return model, fl.DataLoader(pipe, 4, shard=True, num_workers=1)

    def train(model, loader, epochs, stop=None):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for batch in itertools.islice(itertools.chain(*[loader] * epochs), stop):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()]

    unbroken = train(*start(), epochs=2)
    model, loader = start()
    train(model, loader, epochs=2, stop=3)
    checkpoint.save({"model": model, "data": loader}, checkpoint_id=FOLDER / "checkpoint")
    model, loader = start()
    checkpoint.load({"model": model, "data": loader}, checkpoint_id=FOLDER / "checkpoint")
    return unbroken, train(model, loader, epochs=2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(42 + dist.get_rank())
    scenarios = [uneven_filter, dropped, empty_rank, peeked, unset, skipping]
    scenarios += [filtered_shards, resumed_at_every_step, groups, training]
    seen = {scenario.__name__: scenario() for scenario in scenarios}
    (FOLDER / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
