"""Decode a few frames of a file and little else.

One pass over the packets gives every frame's time with nothing decoded. That is taken on trust
only while the decoder agrees with it: at any surprise the caller decodes the whole file instead.
"""

import itertools
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Any

import av
import numpy as np

from edgevid.video.file import VideoFile
from edgevid.video.frame import Part
from edgevid.video.picture import Picture
from edgevid.video.skipping import PROOF_FRAMES

_UNKNOWN = -(2**63)
_MIN_JUMP = 30  # packets
_RESTARTABLE = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video")


class Surprise(Exception):
    """The decoder did not give the frames that the container promised."""


class Index:
    """A file's frames as its container lists them."""

    def __init__(self, video: VideoFile) -> None:
        # For each packet as stored. Plain arrays, since a day of video has millions.
        stamps, orders, keys, hidden = array("q"), array("q"), array("b"), array("b")
        self._reliable = video.has_stamps
        for packet in video.packets():
            if packet.size and (stamps or packet.is_keyframe):
                pts, dts = packet.pts, packet.dts
                self._reliable &= pts is not None
                stamps.append(pts or 0)
                orders.append(_UNKNOWN if dts is None else dts)
                keys.append(packet.is_keyframe)
                hidden.append(packet.is_discard)
        video.check()
        self._restartable = video.decoder.intra_only or video.decoder.codec in _RESTARTABLE
        self._stamps, self._orders = np.array(stamps, np.int64), np.array(orders, np.int64)
        self._starts = np.flatnonzero(keys)  # where decoding can start
        self._is_shown = (np.array(hidden) == 0) & (self._stamps >= self._stamps[:1])
        shown = np.flatnonzero(self._is_shown)
        self._shown = shown[self._stamps[shown].argsort()]  # packets, in display order
        self._shown_at = self._stamps[self._shown]
        in_order = (np.diff(self._orders[self._orders != _UNKNOWN]) >= 0).all()
        self._reliable &= bool(len(shown) and in_order and np.diff(self._shown_at).all())
        if self._reliable:
            self.times = ((self._shown_at - self._shown_at[0]) * video.tick).round(6)
        else:
            self.times = np.arange(hidden.count(0) or 1) * video.interval

    def pictures(
        self, video: VideoFile, indices: Collection[int]
    ) -> Iterator[tuple[int, Callable[[], Picture]]]:
        """The frames at these places in display order, from any opening of the file.

        Raises Surprise.
        """
        if not self._reliable:
            raise Surprise
        decoder, skips = video.decoder, video.skips
        places = {int(self._shown_at[place]): place for place in indices}
        targets = {*self._shown[list(indices)].tolist(), *self._shown[:PROOF_FRAMES].tolist()}
        for span in self._spans(video, targets):
            # The frames that must come: all of the span's, unless some are skipped.
            packets = [i for i in targets if i in span] if skips else span
            stamps = self._stamps[packets][self._is_shown[packets]]
            due = set(stamps[stamps >= self._stamps[span[0]]].tolist())
            try:
                for packet in itertools.chain(self._read(video, span), [None]):
                    wanted = packet is None or not skips or packet.pts in due
                    for frame in decoder.decode(packet, wanted):
                        if frame.is_corrupt or frame.pts is None or frame.pts < self._shown_at[0]:
                            raise Surprise
                        picture = decoder.picture(frame)
                        if frame.pts in due and frame.pts in places:
                            yield places[frame.pts], picture
                        due.discard(frame.pts)
            except (av.FFmpegError, IndexError) as error:
                raise Surprise from error
            if due:
                raise Surprise
            decoder.restart()

    @property
    def can_start_anywhere(self) -> bool:
        return self._reliable and self._restartable

    def part(self, place: int, stop: float) -> Part:
        """From the frame at this place in display order, if `can_start_anywhere`."""
        entry = self._entry(self._start_for(int(self._shown[place]))) if place else None
        return Part(float(self.times[place]), stop, int(self._shown_at[0]), entry)

    def _start_for(self, target: int) -> int:
        """The packet from which this one can be decoded."""
        stamps, starts = self._stamps, self._starts
        place = int(starts.searchsorted(target, "right")) - 1
        while place and stamps[starts[place]] > stamps[target]:  # it refers to the group before
            place -= 1
        return int(starts[place])

    def _entry(self, packet: int) -> tuple[int, int]:
        first, order = int(self._stamps[packet]), int(self._orders[packet])
        return first if order == _UNKNOWN else min(first, order), first

    def _spans(self, video: VideoFile, targets: Collection[int]) -> list[range]:
        """The runs of packets to decode, each from a place where decoding can start."""
        if video.is_short or not self._restartable:
            return [range(len(self._stamps))]
        spans = [range(1)]
        for target in sorted(targets):
            start = self._start_for(target)
            while spans and start < spans[-1].stop + _MIN_JUMP:
                start = min(start, spans.pop().start)
            spans.append(range(start, target + 1))
        return spans

    def _read(self, video: VideoFile, span: range) -> Iterator["av.Packet[Any]"]:
        container, stream = video.container, video.stream
        place, first = self._entry(span[0])
        container.seek(place, stream=stream)
        packets = (packet for packet in container.demux(stream) if packet.size)
        found = itertools.dropwhile(lambda packet: packet.pts != first, packets)
        for index in span:
            if (packet := next(found, None)) is None or packet.pts != self._stamps[index]:
                raise Surprise
            yield packet
