"""Pipes that are iterated. docs/operators.md lists them with their chained methods."""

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
from feedline._pipes.cycling import Cycler
from feedline._pipes.disk_cache import EndOnDiskCacheHolder, OnDiskCacheHolder
from feedline._pipes.files import FileLister, FileOpener, HashChecker, Saver, ShardExpander
from feedline._pipes.frames import DataFrameMaker, ParquetDataFrameLoader
from feedline._pipes.mapping import Filter, FlatMapper, Mapper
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
from feedline._pipes.remote import (
    FSSpecFileLister,
    FSSpecFileOpener,
    FSSpecSaver,
    HttpReader,
    HuggingFaceHubReader,
    OnlineReader,
)
from feedline._pipes.sharding import ShardingFilter, ShardingRoundRobinDispatcher
from feedline._pipes.shuffling import Shuffler
from feedline._pipes.sources import IterableWrapper

__all__ = [
    "Batcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Cycler",
    "DataFrameMaker",
    "Decompressor",
    "Demultiplexer",
    "EndOnDiskCacheHolder",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Forker",
    "HashChecker",
    "HttpReader",
    "HuggingFaceHubReader",
    "IterDataPipe",
    "IterableWrapper",
    "JsonParser",
    "LineReader",
    "Mapper",
    "OnDiskCacheHolder",
    "OnlineReader",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "RarArchiveLoader",
    "RoundRobinDemultiplexer",
    "RoutedDecoder",
    "Saver",
    "ShardExpander",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "Shuffler",
    "StreamReader",
    "TFRecordLoader",
    "TarArchiveLoader",
    "UnZipper",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
]
