"""Images for tests: made-up ones, and real photos where they are present."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

DATA = os.environ.get("FEEDLINE_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data"
IMAGENET = Path(DATA) / "imagenet"
needs_imagenet = pytest.mark.skipif(not IMAGENET.is_dir(), reason="no ImageNet sample")


def picture(width=200, height=150, seed=0, grain=8):
    """Random colours in blobs about `grain` pixels wide."""
    shape = (height // grain + 2, width // grain + 2, 3)
    coarse = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def chw(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1).contiguous()


def distance(first, second):
    """The mean difference in grey levels."""
    assert first.shape == second.shape
    return np.abs(first.numpy().astype(np.float32) - second.numpy()).mean().item()
