"""Region decoding through libjpeg-turbo's TurboJPEG 3 interface.

No Python binding exposes `tj3SetCroppingRegion`, so this calls the shared library that the
`turbojpeg` wheel ships. Unlike the libjpeg interface, it reports errors by return value.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata

from feedline.vision._pixels import Pixels

_DECOMPRESS = 1
_STOP_ON_WARNING, _SCAN_LIMIT = 0, 13
_RGB, _GRAY = 0, 6
# Encoders write about ten scans. Thousands of tiny ones would take minutes to decode.
MAX_SCANS = 500


class TurboError(Exception):
    """The library's first warning or error."""


class _Factor(ctypes.Structure):
    _fields_ = (("num", c_int), ("denom", c_int))


class _Region(ctypes.Structure):
    _fields_ = (("x", c_int), ("y", c_int), ("w", c_int), ("h", c_int))


_SIGNATURES = {
    "tj3Init": (c_void_p, [c_int]),
    "tj3Set": (c_int, [c_void_p, c_int, c_int]),
    "tj3DecompressHeader": (c_int, [c_void_p, c_char_p, c_size_t]),
    "tj3SetScalingFactor": (c_int, [c_void_p, _Factor]),
    "tj3SetCroppingRegion": (c_int, [c_void_p, _Region]),
    "tj3Decompress8": (c_int, [c_void_p, c_char_p, c_size_t, c_void_p, c_int, c_int]),
    "tj3GetErrorStr": (c_char_p, [c_void_p]),
    "tj3Destroy": (None, [c_void_p]),
}


@cache
def library() -> ctypes.CDLL | None:
    """The wheel's libturbojpeg, or None on a platform that has no wheel."""
    try:
        files = metadata.files("turbojpeg") or []
    except metadata.PackageNotFoundError:
        return None
    for file in files:
        if file.name.startswith("libturbojpeg") or file.match("turbojpeg*.dll"):
            loaded = ctypes.CDLL(str(file.locate()))
            for name, (result, arguments) in _SIGNATURES.items():
                function = getattr(loaded, name)
                function.restype, function.argtypes = result, arguments
            return loaded
    return None


def decode(data: bytes, shrink: int, left: int, top: int, out: Pixels) -> None:
    """Fill the contiguous `out` from (left, top) of the image at 1/`shrink` of its size."""
    turbo = library()
    assert turbo is not None
    height, width, channels = out.shape
    # A reused handle would lend one file's tables to the next, and a new one takes microseconds.
    handle = turbo.tj3Init(_DECOMPRESS)
    if not handle:
        raise MemoryError("Cannot create a JPEG decoder.")
    try:
        if (
            turbo.tj3Set(handle, _STOP_ON_WARNING, 1)
            or turbo.tj3Set(handle, _SCAN_LIMIT, MAX_SCANS)
            or turbo.tj3DecompressHeader(handle, data, len(data))
            or turbo.tj3SetScalingFactor(handle, _Factor(1, shrink))
            or turbo.tj3SetCroppingRegion(handle, _Region(left, top, width, height))
            or turbo.tj3Decompress8(
                handle, data, len(data), out.ctypes.data, 0, _RGB if channels == 3 else _GRAY
            )
        ):
            raise TurboError(turbo.tj3GetErrorStr(handle).decode())
    finally:
        turbo.tj3Destroy(handle)
