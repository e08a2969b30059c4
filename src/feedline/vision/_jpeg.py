"""Ordinary JPEG files: reading the header, and decoding no more than a crop needs."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from feedline.vision import _pillow, _turbo
from feedline.vision._pixels import Box, Patch, Scratch, check_size, covering

_BASELINE, _PROGRESSIVE = 0xC0, 0xC2
_SCAN, _RESTART_INTERVAL, _APP1, _RESTART = 0xDA, 0xDD, 0xE1, 0xD0
_END = b"\xff\xd9"
# The size in pixels of a coded unit, by the sampling factors of each component.
_UNITS = {
    b"\x11": (8, 8),
    b"\x11\x11\x11": (8, 8),
    b"\x21\x11\x11": (16, 8),
    b"\x12\x11\x11": (8, 16),
    b"\x22\x11\x11": (16, 16),
}
# After these the library would make up pixels. Its other complaints are about harmless quirks.
_DAMAGE = ("premature end", "bad huffman code", "instead of rst", "progressive jpeg image has more")
# Finding restart markers costs about as much as decoding this share of the rows.
_WORTH_SKIPPING = 0.05
# Subsampled colour is interpolated, so this many pixels at a region's edge are slightly off.
_CHROMA_REACH = 2

_scratch = Scratch()


@dataclass(slots=True)
class Jpeg:
    """An 8-bit gray or colour JPEG of which only the header has been read."""

    data: bytes
    width: int
    height: int
    orientation: int
    channels: int
    unit: tuple[int, int]
    frame: int  # offset of the frame header's fields
    scan: int  # offset of the coded data
    restart: int  # units between restart markers, or 0 if decoding must start at the top

    def read(self, box: Box, shrink: int) -> Patch:
        """The pixels of a box, shrunk by at most `shrink`."""
        shrink = _pillow.safe_shrink(shrink, self.unit)
        x, y, width, height = (value / shrink for value in box)
        left, right = covering(x, width, _CHROMA_REACH, -(-self.width // shrink))
        top, bottom = covering(y, height, _CHROMA_REACH, -(-self.height // shrink))
        left -= left % (self.unit[0] // shrink)
        data, skipped = self._from_row(top * shrink)
        pixels = _scratch.take((bottom - top, right - left, self.channels))
        try:
            _turbo.decode(data, shrink, left, top - skipped // shrink, pixels)
        except _turbo.TurboError as error:
            if any(sign in str(error).lower() for sign in _DAMAGE):
                raise _pillow.damaged(error) from None
            return _pillow.LazyJpeg(self.data).read(box, shrink)
        return Patch(pixels, left, top, shrink)

    def _from_row(self, row: int) -> tuple[bytes, int]:
        """A JPEG without some of the rows above `row`, and how many it lacks.

        Huffman decoding is most of the work, and can only begin at a restart marker.
        """
        if not self.restart:
            return self.data, 0
        unit_width, unit_height = self.unit
        across, down = -(-self.width // unit_width), -(-self.height // unit_height)
        rows = row // unit_height
        rows -= rows % (math.lcm(across, self.restart) // across)
        if rows < down * _WORTH_SKIPPING:
            return self.data, 0
        coded = np.frombuffer(self.data, np.uint8, offset=self.scan)
        codes = np.flatnonzero(coded[:-1] == 0xFF) + 1
        count = (across * down - 1) // self.restart
        codes = codes[coded[codes] != 0][:count]
        numbers = (np.arange(count) % 8 + _RESTART).astype(np.uint8)
        if not np.array_equal(coded[codes], numbers):
            return self.data, 0  # a lost marker would shift the picture unnoticed
        dropped = rows * across // self.restart
        start = codes[dropped - 1] + 1
        rest = coded[start:].copy()
        rest[codes[dropped:] - start] = numbers[: count - dropped]
        header = bytearray(self.data[: self.scan])
        struct.pack_into(">H", header, self.frame + 1, self.height - rows * unit_height)
        return b"".join((header, rest.data)), rows * unit_height


def open_jpeg(data: bytes) -> Jpeg | None:
    """Read a JPEG's header. Anything unusual or incomplete gives None, and is left to Pillow."""
    if _turbo.library() is None:
        return None
    at, frame, restart, exif = 2, 0, 0, b""
    marker, sequential = 0, False
    try:
        while marker != _SCAN:
            prefix, marker, length = struct.unpack_from(">BBH", data, at)
            # Markers without a length would make this walk part ways with the library's.
            if prefix != 0xFF or not 0xC0 <= marker < 0xFF or _RESTART <= marker < _SCAN:
                return None
            body, at = at + 4, at + 2 + length
            if _BASELINE <= marker <= _PROGRESSIVE:
                frame, sequential = body, marker != _PROGRESSIVE
            elif marker == _RESTART_INTERVAL:
                (restart,) = struct.unpack_from(">H", data, body)
            elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", body):
                exif = data[body:at]
        precision, height, width, channels = struct.unpack_from(">BHHB", data, frame)
    except struct.error:
        return None
    unit = _UNITS.get(data[frame + 7 : frame + 6 + 3 * channels : 3])
    # A crop may stop short of the end, but a truncated file must fail for every crop.
    if not frame or precision != 8 or unit is None or data.rfind(_END, at) < 0:
        return None
    check_size(width, height)
    single_scan = sequential and data[body] == channels
    orientation = _pillow.exif_orientation(exif) if exif else 1
    return Jpeg(
        data, width, height, orientation, channels, unit, frame, at, restart if single_scan else 0
    )
