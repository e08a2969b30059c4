"""The data, model and command line that the framework examples share."""

import argparse
from pathlib import Path
from typing import Any

import torch

import feedline as fl

EPOCHS, SAVE_EVERY = 3, 4


class Points(fl.Dataset[dict[str, torch.Tensor]]):
    """Points on a plane. Each read adds fresh noise, as an augmentation would."""

    def __len__(self) -> int:
        return 96

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        point = torch.tensor([index % 8, index // 8]) / 8
        return {"x": point + 0.05 * torch.randn(2), "labels": point @ torch.tensor([2.0, -1.0])}


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        return {"loss": torch.nn.functional.mse_loss(self.linear(x)[:, 0], labels)}


def arguments(description: str | None, argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("checkpoints"), help="where to save")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return args
