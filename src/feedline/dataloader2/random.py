"""Seeds that workers and ranks share, and seeds of their own."""

from feedline.dataloader2._seeds import SeedGenerator, dist_share_seed

__all__ = ["SeedGenerator", "dist_share_seed"]
