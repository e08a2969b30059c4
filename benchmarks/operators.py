"""Every operator beside torchdata 0.9, through each way of calling it, worst ratio first.

Run it with `python -m benchmarks.operators`, after `make test` has installed that torchdata.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.tables import markdown
from tests.torchdata_cases import CASES, SEEDS, Inputs

#: Interfaces, each with the number of input items.
WAYS = [
    ("plain", 100),
    ("plain", 20_000),
    ("0 workers", 100),
    ("0 workers", 20_000),
    ("DataLoader2", 20_000),
    ("2 workers", 2000),
]


class Sized(Inputs):
    def __init__(self, pipes: Any, seed: int, size: int) -> None:
        super().__init__(pipes, seed)
        self.size = size

    def some(self, make: Callable[[], Any], most: int = 0) -> Any:
        return self.wrap([make() for _ in range(self.size)])

    def sequence(self) -> Any:
        return self.map.SequenceWrapper([self.digit() for _ in range(self.size)])


def through(library: str, way: str, pipe: Any) -> Iterable[Any]:
    if way == "plain":
        return pipe
    if way == "DataLoader2":
        return import_module(f"{library}.dataloader2").DataLoader2(pipe)
    loader: Any = torch.utils.data if library == "torchdata" else import_module(library)
    workers = int(way[0])
    if workers and library == "torchdata" and hasattr(pipe, "sharding_filter"):
        pipe = pipe.sharding_filter()  # Or each worker would deliver everything.
    return loader.DataLoader(pipe, batch_size=None, num_workers=workers)


def seconds(library: str, name: str, way: str, size: int) -> dict[int, float]:
    """The least time for a pass, under the first seed whose parameters give items and no error."""
    for seed in SEEDS:
        try:
            built = CASES[name](Sized(import_module(f"{library}.datapipes"), seed, size))
            items = through(library, way, built[0] if isinstance(built, list) else built)
            times: list[float] = []
            while len(times) < 2 or (sum(times) < 0.02 and len(times) < 20):
                began = time.perf_counter()
                count = sum(1 for _ in items)
                times.append(time.perf_counter() - began)
        except Exception:
            continue
        if count:
            return {seed: min(times)}
    return {}


def serve(library: str) -> None:
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(seconds(library, *json.loads(line))), flush=True)


def start(library: str) -> Any:
    path = {"PYTHONPATH": str(Path(sys.prefix, "torchdata09"))} if library == "torchdata" else {}
    command = [sys.executable, "-m", "benchmarks.operators", "--serve", library]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | path)


def ask(process: Any, *request: Any) -> dict[str, float]:
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    ratios: dict[str, list[float | None]] = {name: [] for name in options.cases}
    with start("feedline") as ours, start("torchdata") as theirs:
        for name, row in ratios.items():
            for way in WAYS:
                mine, peer = ask(ours, name, *way), ask(theirs, name, *way)
                seed = next(iter(mine.keys() & peer.keys()), None)
                row.append(None if seed is None else peer[seed] / mine[seed])
    table = [["Times torchdata's speed", *(f"{way}, {size:,}" for way, size in WAYS)]]
    for name, row in sorted(ratios.items(), key=lambda pair: min(filter(None, pair[1]), default=0)):
        table.append([name, *("-" if ratio is None else f"{ratio:.2f}" for ratio in row)])
    print(markdown(table))


if __name__ == "__main__":
    main()
