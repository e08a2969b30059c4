"""The command line that the three RoBERTa examples share."""

import argparse
import hashlib
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch


def parser(description: str | None, downloads: bool = True) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    data = "SST-2's folder or one of its files" + " (default: download it)" * downloads
    flags.add_argument("--data", type=Path, required=not downloads, help=data)
    flags.add_argument("--split", choices=["train", "dev"], default="train")
    flags.add_argument("--batch-size", type=int, default=4)
    flags.add_argument("--train-steps", type=int, default=-1, help="default: the whole split")
    flags.add_argument("--num-workers", type=int, default=0)
    return flags


def train(batches: Iterable[tuple[torch.Tensor, torch.Tensor]], steps: int) -> None:
    """Stands in for a training loop. The digest shows whether two pipelines agree."""
    digest, count, rows, start = hashlib.sha256(), 0, 0, time.perf_counter()
    for tokens, labels in islice(batches, None if steps < 0 else steps):
        digest.update(tokens.long().numpy().tobytes() + labels.long().numpy().tobytes())
        count, rows = count + 1, rows + len(labels)
    print(f"{count:,} batches, {rows:,} sentences, {time.perf_counter() - start:.2f} s")
    print(f"SHA-256 of tokens and labels: {digest.hexdigest()}")
