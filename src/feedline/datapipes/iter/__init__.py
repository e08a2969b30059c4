"""Pipes that are iterated. docs/operators.md lists them with their chained methods."""

from feedline._engine.agreement import PrefetchTimeoutError
from feedline._pipes.archives import (
    Bz2FileLoader,
    Decompressor,
    Extractor,
    RarArchiveLoader,
    TarArchiveLoader,
    XzFileLoader,
    ZipArchiveLoader,
)
from feedline._pipes.base import Pipe as IterDataPipe
from feedline._pipes.batching import Batcher, Collator
from feedline._pipes.branching import Demultiplexer, Forker, RoundRobinDemultiplexer, UnZipper
from feedline._pipes.caching import InMemoryCacheHolder
from feedline._pipes.combining import (
    Concater,
    Multiplexer,
    MultiplexerLongest,
    Zipper,
    ZipperLongest,
)
from feedline._pipes.counting import Enumerator, Header, IndexAdder, LengthSetter, Repeater
from feedline._pipes.cycling import Cycler
from feedline._pipes.disk_cache import EndOnDiskCacheHolder, OnDiskCacheHolder
from feedline._pipes.files import FileLister, FileOpener, HashChecker, Saver, ShardExpander
from feedline._pipes.frames import DataFrameMaker, ParquetDataFrameLoader
from feedline._pipes.fullsync import FullSync
from feedline._pipes.grouping import BucketBatcher, Grouper, MaxTokenBucketizer
from feedline._pipes.joining import IterKeyZipper, MapKeyZipper
from feedline._pipes.keyed import MapToIterConverter
from feedline._pipes.mapping import Filter, FlatMapper, Mapper
from feedline._pipes.mixing import SampleMultiplexer
from feedline._pipes.packing import Packer
from feedline._pipes.parsers import (
    CSVDictParser,
    CSVParser,
    JsonParser,
    LineReader,
    ParagraphAggregator,
    RoutedDecoder,
    StreamReader,
    TFRecordLoader,
    WebDataset,
)
from feedline._pipes.pooling import BatchAsyncMapper, BatchMapper, ThreadPoolMapper
from feedline._pipes.prefetching import PinMemory, Prefetcher
from feedline._pipes.rebatching import Rebatcher
from feedline._pipes.remote import (
    FSSpecFileLister,
    FSSpecFileOpener,
    FSSpecSaver,
    HttpReader,
    HuggingFaceHubReader,
    OnlineReader,
)
from feedline._pipes.reshaping import Dropper, Flattener, Rows2Columnar, Slicer, UnBatcher
from feedline._pipes.scrambling import InBatchShuffler, Sampler, ShuffledFlatMapper
from feedline._pipes.sharding import ShardingFilter, ShardingRoundRobinDispatcher
from feedline._pipes.shuffling import Shuffler
from feedline._pipes.sources import IterableWrapper
from feedline._pipes.splitting import RandomSplitter

__all__ = [
    "BatchAsyncMapper",
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Concater",
    "Cycler",
    "DataFrameMaker",
    "Decompressor",
    "Demultiplexer",
    "Dropper",
    "EndOnDiskCacheHolder",
    "Enumerator",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Flattener",
    "Forker",
    "FullSync",
    "Grouper",
    "HashChecker",
    "Header",
    "HttpReader",
    "HuggingFaceHubReader",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IterDataPipe",
    "IterKeyZipper",
    "IterableWrapper",
    "JsonParser",
    "LengthSetter",
    "LineReader",
    "MapKeyZipper",
    "MapToIterConverter",
    "Mapper",
    "MaxTokenBucketizer",
    "Multiplexer",
    "MultiplexerLongest",
    "OnDiskCacheHolder",
    "OnlineReader",
    "Packer",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "PinMemory",
    "PrefetchTimeoutError",
    "Prefetcher",
    "RandomSplitter",
    "RarArchiveLoader",
    "Rebatcher",
    "Repeater",
    "RoundRobinDemultiplexer",
    "RoutedDecoder",
    "Rows2Columnar",
    "SampleMultiplexer",
    "Sampler",
    "Saver",
    "ShardExpander",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "ShuffledFlatMapper",
    "Shuffler",
    "Slicer",
    "StreamReader",
    "TFRecordLoader",
    "TarArchiveLoader",
    "ThreadPoolMapper",
    "UnBatcher",
    "UnZipper",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "Zipper",
    "ZipperLongest",
]
