"""torchdata's DataPipe classes, under their old names."""

from feedline._pipes import archives, batching, branching, cycling, disk_cache, files, mapping, parsers, remote, sharding, shuffling  # noqa
