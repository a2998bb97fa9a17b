"""Tell a file that was cut short from one whose header merely overstates its length."""

from pathlib import Path

import av

_SEGMENT = bytes.fromhex("18538067")  # the element that holds all of a Matroska file


def stated_bytes(path: Path, stream: av.VideoStream) -> int | None:
    """How long the file must be by its own structure, where that says."""
    kind = stream.container.format.name
    if "mp4" in kind:
        entries = stream.index_entries
        return entries[-1].pos + entries[-1].size if len(entries) else None
    with path.open("rb") as file:
        head = file.read(128)
    if kind == "avi":
        size = int.from_bytes(head[4:8], "little")
        return size + 8 if 0 < size < 0xFFFFFFFF else None
    if "matroska" in kind and 0 < (start := head.find(_SEGMENT) + 4) - 4 < len(head) - 12:
        width = 9 - head[start].bit_length()
        unknown = (1 << 7 * width) - 1  # what a recorder writes that cannot go back
        size = int.from_bytes(head[start : start + width], "big") & unknown
        return start + width + size if size != unknown else None
    return None
