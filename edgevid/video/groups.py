"""Leave out the end of a group of pictures where no frame of it is wanted.

Frames refer only to those stored before them, and none refers past an IDR picture. FFmpeg's
key-frame flag is not enough: open groups and gradual refresh carry it too.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import av

Planned = tuple["av.Packet[Any]", bool]  # and whether its frame is wanted
_MAX_HELD = 1000  # packets
# By codec: the shift and mask of a unit's type, the types of IDR, and those of parameter sets.
_UNITS = {"h264": (0, 31, {5}, {7, 8}), "hevc": (1, 63, {19, 20}, {32, 33, 34})}
_START_CODE = re.compile(b"\0\0\1(.)", re.DOTALL)


def without_unused_ends(
    planned: Iterable[Planned], stream: av.VideoStream, allowed: Callable[[], bool]
) -> Iterator[Planned]:
    """The same packets, less unwanted ones that only an IDR picture follows, while `allowed`."""
    codec, header = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
    if codec not in _UNITS:
        yield from planned
        return
    shift, mask, fresh, settings = _UNITS[codec]
    at = 4 if codec == "h264" else 21
    prefix = (header[at] & 3) + 1 if len(header) > at and header[0] == 1 else 0
    held: list[Planned] = []
    for packet, wanted in planned:
        if packet.size and (packet.is_keyframe or not wanted):
            types = {first >> shift & mask for first in _first_bytes(memoryview(packet), prefix)}
            if packet.is_keyframe and types & fresh and allowed():
                held.clear()
            must_go = wanted or bool(types & settings)  # later groups may rely on parameter sets
        else:
            must_go = True
        held.append((packet, wanted))
        if must_go or len(held) == _MAX_HELD:
            yield from held
            held.clear()
    yield from held


def _first_bytes(data: memoryview, prefix: int) -> Iterator[int]:
    """Of each unit in a packet, after lengths of `prefix` bytes or else after start codes."""
    if not prefix:
        yield from (match[1][0] for match in _START_CODE.finditer(data))
        return
    at = 0
    while at + prefix < len(data):
        yield data[at + prefix]
        at += prefix + int.from_bytes(data[at : at + prefix], "big")
