"""Step times on a GPU: `device=` and `pin_memory=` against torch's pinning and preloaded batches.

Run it with `python -m benchmarks.device`.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

import feedline as fl
from benchmarks.tables import markdown

WARM_UP = 10


class Images(torch.utils.data.Dataset[Any]):
    """Samples that cost next to nothing to make, so that only moving them is measured."""

    def __init__(self, count: int, side: int) -> None:
        self.count, self.image = count, torch.rand(3, side, side)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.image, index


def timed_steps(batches: Iterable[Any], weight: torch.Tensor, layers: int) -> list[float]:
    """Milliseconds between the ends of steps on the GPU, which never waits for a measurement."""
    ends = []
    for batch in batches:
        images, labels = (part.to("cuda", non_blocking=True) for part in batch)
        hidden = weight + images.mean() + labels[0]
        for _ in range(layers):
            hidden = (hidden @ weight).tanh()
        ends.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
        ends[-1].record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(ends[WARM_UP:])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    shape = {"batch": 256, "side": 224, "steps": 150, "workers": 6, "layers": 300, "width": 3072}
    for name, default in {**shape, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    dataset = Images(options.batch * options.steps, options.side)
    weight = torch.randn(options.width, options.width, dtype=torch.bfloat16, device="cuda")
    preloaded = [part.cuda() for part in next(iter(fl.DataLoader(dataset, options.batch)))]
    ours, theirs = (
        partial(loader, dataset, options.batch, num_workers=options.workers)
        for loader in (fl.DataLoader, torch.utils.data.DataLoader)
    )
    contenders: dict[str, Callable[[], Iterable[Any]]] = {
        "preloaded on the GPU": lambda: [preloaded] * options.steps,
        "feedline, device": partial(ours, device="cuda"),
        "feedline, pin_memory": partial(ours, pin_memory=True),
        "torch, pin_memory": partial(theirs, pin_memory=True),
        "torch, not pinned": theirs,
    }
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    cpu = dict.fromkeys(contenders, 0.0)
    for _, (name, build) in itertools.product(range(options.rounds), contenders.items()):
        began = time.process_time()
        steps[name] += timed_steps(build(), weight, options.layers)
        cpu[name] += (time.process_time() - began) * 1000 / options.steps / options.rounds
    rows = [["Step, ms", "Median", "Mean", "p99", "Trainer's CPU"]]
    for name, times in steps.items():
        figures = np.median(times), np.mean(times), np.percentile(times, 99), cpu[name]
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    print(f"{torch.cuda.get_device_name()}, {preloaded[0].nbytes / 1e6:.2f} MB a batch")
    print(markdown(rows))


if __name__ == "__main__":
    main()
