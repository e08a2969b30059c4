"""The small files that tokenizers are made from."""

import os

from feedline._extras import require
from feedline._sources.storage import find_files

Location = str | os.PathLike[str]


def read_bytes(location: Location) -> bytes:
    """The content of one path or URL."""
    files = find_files(location)
    if len(files) > 1:
        raise ValueError(f"Expected one file, but found {len(files)}, such as {files[0].url}.")
    with files[0].open() as stream:
        return stream.read()


def read_text(location: Location) -> str:
    return read_bytes(location).decode("utf-8-sig")


def read_lines(location: Location) -> list[str]:
    # Not `splitlines`: vocabularies hold U+2028 and the like as tokens.
    return read_text(location).replace("\r\n", "\n").removesuffix("\n").split("\n")


def model_file(model: Location, name: str, revision: str | None = None) -> str:
    """The local path of a file in a model's folder, or in its repository on the Hub."""
    if os.path.isdir(model):
        return os.path.join(model, name)
    hub = require("huggingface_hub", "text")
    return str(hub.hf_hub_download(os.fspath(model), name, revision=revision))
