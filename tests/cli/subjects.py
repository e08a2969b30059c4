"""What the command is pointed at: sound pipelines, and others with one fault planted in each."""

import os
import random
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.data as data

import feedline as fl
from feedline import dataloader2

COUNT = 61
text = "no data"


def jitter(number):
    return {"id": number, "noise": random.random(), "tokens": [1] * (1 + number % 5)}


def slow(number):
    time.sleep(0.002)
    return number


class Augmented(data.Dataset):
    def __init__(self):
        self.images, self.rng = torch.rand(COUNT, 4), np.random.default_rng(0)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.images[index] + self.rng.random(), index % 3


class Stream(data.IterableDataset):
    """It splits itself by worker, and can resume."""

    def __init__(self):
        self.done = 0

    def share(self, part, of):
        return range(part, COUNT, of)

    def __iter__(self):
        info = data.get_worker_info()
        share = self.share(info.id, info.num_workers) if info else self.share(0, 1)
        for number in share[self.done :]:
            self.done += 1
            yield number, self.draw()
        self.done = 0

    def draw(self):
        return random.random()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ByRank(Stream):
    def share(self, part, of):
        return range(int(os.environ["RANK"]), COUNT, int(os.environ["WORLD_SIZE"]))[part::of]


padded = fl.pipe(range(COUNT)).shuffle().map(jitter).batch(8).collate(pad={"tokens": 0})
dropping = fl.pipe(range(COUNT)).shuffle().filter(lambda n: n % 7 > 0).batch(8, drop_last=True)
endless = fl.pipe(range(COUNT)).shuffle().cycle().map(jitter)
slowly = fl.pipe(range(400)).map(slow).batch(4).collate()
unsharded = fl.DataLoader(Augmented(), 8, shuffle=True)
empty = fl.pipe([])


def sharded():
    return fl.DataLoader(Augmented(), 8, True, drop_last=True, num_workers="auto", shard=True)


def careful_torch():
    dataset = data.TensorDataset(torch.arange(COUNT))
    return data.DataLoader(dataset, 8, sampler=data.DistributedSampler(dataset))


def plain_torch():
    return data.DataLoader(Augmented(), 8, shuffle=True, num_workers=2)


def numbers():
    yield from range(COUNT)


class Overlapping(Stream):
    def share(self, part, of):
        return range(part, COUNT)


class Truncating(Stream):
    def share(self, part, of):
        return range(part * (COUNT // of), (part + 1) * (COUNT // of))


class Unsplit(data.IterableDataset):
    def __iter__(self):
        return iter(range(COUNT))


def copied_by_torch():
    return data.DataLoader(Unsplit(), 8, num_workers=2)


class OwnDraws(Stream):
    rng = random.Random(0)

    def draw(self):
        return self.rng.random()

    def state_dict(self):
        return {"done": self.done, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.done = state["done"]
        self.rng.setstate(state["rng"])


class Reseeding(Augmented):
    def __getitem__(self, index):
        return self.images[index] + np.random.default_rng(42).random()


class Forgetful(Stream):
    def load_state_dict(self, state):
        self.done = max(0, state["done"] - 1)


def shuffled_by_rank():
    rank, size = dist.get_rank(), dist.get_world_size()
    keys = np.random.default_rng(rank).permutation(COUNT)[rank::size].tolist()
    return data.DataLoader(range(COUNT), 8, sampler=keys)


class Broken(Augmented):
    def __getitem__(self, index):
        raise OSError("[bold]no disk[/bold]")


class FailsOnOneRank(ByRank):
    def draw(self):
        return 1 / (int(os.environ["RANK"]) - 1)


def served():
    services = dataloader2.DistributedReadingService(), dataloader2.MultiProcessingReadingService(3)
    pipe = fl.pipe(range(COUNT)).sharding_filter().map(jitter)
    return dataloader2.DataLoader2(pipe, None, dataloader2.SequentialReadingService(*services))


def served_its_own_way():
    class Own(dataloader2.ReadingServiceInterface):
        def initialize(self, datapipe):
            return datapipe

    return dataloader2.DataLoader2(fl.pipe(range(COUNT)), reading_service=Own())
