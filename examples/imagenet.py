"""Train a ResNet-18 for a few steps on a folder of photos, or on tar shards.

    python examples/imagenet.py --data imagenet/train
    python examples/imagenet.py --data imagenet/train --pipe --grid batch.png
    python examples/imagenet.py --data imagenet/train --write-shards shards
    python examples/imagenet.py --shards shards

The first is an ordinary torchvision program but for the import of DataLoader. The pipe form
decodes only each crop, sends bytes instead of floats, and normalizes on the device.
"""

import argparse
import io
import itertools
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torchvision import datasets, models, transforms, utils

import feedline as fl
from feedline import DataLoader  # instead of: from torch.utils.data import DataLoader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHARD_SIZE = 1000

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


def torchvision_batches(args: argparse.Namespace) -> Batches:
    """Epoch after epoch of normalized images and labels, as torchvision's users write it."""
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(args.size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )
    photos = datasets.ImageFolder(args.data, augment)
    loader = DataLoader(photos, batch_size=args.batch_size, shuffle=True, num_workers=args.workers)
    while True:
        for images, labels in loader:
            yield images.to(args.device), labels.to(args.device)


def pipe_batches(args: argparse.Namespace) -> Batches:
    """The same from a pipe."""
    photos = fl.read_tar(args.shards).map(as_photo) if args.shards else fl.read_images(args.data)
    batches = (
        photos.shuffle()
        .map(fl.vision.RandomResizedCrop(args.size, flip=True), input_col="image")
        .batch(args.batch_size)
        .collate()
    )
    normalize = fl.vision.Normalize(MEAN, STD)
    with DataLoader(batches, num_workers=args.workers, seed=0, device=args.device) as loader:
        while True:
            for batch in loader:
                yield normalize(batch["image"]), batch["label"]


def as_photo(sample: dict[str, Any]) -> dict[str, Any]:
    """Give a WebDataset sample the columns of `read_images`."""
    return {"image": sample["jpg"], "label": int(sample["cls"])}


def write_shards(data: str, folder: Path) -> None:
    """Pack a folder of photos in WebDataset's layout."""
    folder.mkdir(parents=True, exist_ok=True)
    photos = enumerate(track(fl.read_images(data).shuffle(), "Packing"))
    for number, samples in itertools.groupby(photos, lambda sample: sample[0] // SHARD_SIZE):
        with tarfile.open(folder / f"{number:05d}.tar", "x") as shard:
            for key, photo in samples:
                for extension, content in ("jpg", photo["image"]), ("cls", b"%d" % photo["label"]):
                    member = tarfile.TarInfo(f"{key:08d}.{extension}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def save_grid(images: torch.Tensor, path: Path) -> None:
    """Save a batch as the model sees it, with the normalization undone."""
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    utils.save_image(images.cpu() * std + mean, path)


def train(batches: Batches, args: argparse.Namespace) -> Table:
    model = models.resnet18(num_classes=args.classes).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    table = Table("Step", "Images", "Loss", "Waiting for data", "Training")
    for step in track(range(1, args.steps + 1), "Training"):
        asked = time.perf_counter()
        images, labels = next(batches)
        waited = time.perf_counter() - asked
        if args.grid and step == 1:
            save_grid(images, args.grid)

        started = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        row = f"{step}", f"{len(labels)}", f"{loss.item():.3f}", f"{1000 * waited:.0f} ms"
        table.add_row(*row, f"{1000 * (time.perf_counter() - started):.0f} ms")
    return table


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", help="a folder with one subfolder of photos per class")
    source.add_argument("--shards", help="a folder, glob or URL of tars with .jpg and .cls members")
    parser.add_argument("--pipe", action="store_true", help="read --data with a pipe")
    parser.add_argument("--grid", type=Path, help="save the first batch to this image file")
    parser.add_argument("--write-shards", type=Path, metavar="FOLDER", help="only pack --data")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="the side of a crop")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(arguments)

    if args.write_shards:
        if not args.data:
            parser.error("--write-shards needs --data")
        write_shards(args.data, args.write_shards)
        return
    torch.manual_seed(0)
    batches = pipe_batches(args) if args.pipe or args.shards else torchvision_batches(args)
    Console().print(train(batches, args))


if __name__ == "__main__":
    main()
