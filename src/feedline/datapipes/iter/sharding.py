"""The sharding point and its groups, under torch's names."""

from feedline._pipes.sharding import SHARDING_PRIORITIES
from feedline._pipes.sharding import ShardingFilter as ShardingFilterIterDataPipe

__all__ = ["SHARDING_PRIORITIES", "ShardingFilterIterDataPipe"]
