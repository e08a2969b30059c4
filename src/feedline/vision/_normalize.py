"""Normalization, done per batch so that images travel as bytes."""

from collections.abc import Sequence

import torch


class Normalize(torch.nn.Module):
    """Compute `(images / 255 - mean) / std` on the device that the images are on.

    It takes a tensor of shape (..., channels, height, width). uint8 gives float32. Floating
    point images are taken to be in 0..1 already, and keep their dtype.

    Args:
        mean: One value per channel, or one for all, on the scale 0..1.
        std: Likewise.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        means, stds = (torch.as_tensor(x, dtype=torch.float64).flatten() for x in (mean, std))
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise ValueError(f"mean has {len(means)} values but std has {len(stds)}.")
        if not stds.all():
            raise ValueError(f"std must not be 0, got {std!r}.")
        self.mean, self.std = tuple(means.tolist()), tuple(stds.tolist())
        # Not buffers, which model.half() would round and DistributedDataParallel would broadcast.
        terms = 1 / stds, 1 / (255 * stds), -means / stds
        self._terms = torch.stack([term.expand_as(terms[-1]) for term in terms])[..., None, None]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """The normalized images, in a new tensor."""
        if not isinstance(images, torch.Tensor):
            raise TypeError(
                f"Normalize takes a tensor, got {type(images).__name__}. "
                'Give it the images of a batch, as in normalize(batch["image"]).'
            )
        floating, channels = images.is_floating_point(), self._terms.shape[1]
        if not floating and images.dtype != torch.uint8:
            raise TypeError(f"Normalize takes uint8 or floating point images, got {images.dtype}.")
        if images.ndim < 3 or channels not in (1, images.shape[-3]):
            raise ValueError(
                f"Normalize expected shape (..., {channels}, height, width), "
                f"got {tuple(images.shape)}."
            )
        dtype = torch.promote_types(images.dtype, torch.float32)
        scale, byte_scale, shift = self._terms.to(dtype).to(images.device, non_blocking=True)
        if floating:
            return torch.addcmul(shift, images, scale).to(images.dtype)
        return images.to(dtype).mul_(byte_scale).add_(shift)

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}"
