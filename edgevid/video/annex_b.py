"""Rewrite H.264 and H.265 packets as an Annex B stream that a decoder can join at any keyframe.

A container stores NAL units after length prefixes (avcC, hvcC) or after start codes, and the
parameter sets in its extradata, in the packets, or in both.
"""

import errno
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av

_START_CODE = b"\0\0\1"
_MAX_PPS_COUNT = 256  # the number of PPS IDs in H.264
_HVCC_HEADER_BYTES = 23


class _NalSyntax(NamedTuple):
    """A codec's NAL unit types, and their position in the first byte of a unit."""

    type_shift: int
    type_mask: int
    slice_types: range
    sequence_types: tuple[int, ...]  # VPS and SPS, in the order that a decoder needs them
    pps_type: int
    delimiter_type: int


_SYNTAXES = {
    "h264": _NalSyntax(0, 31, range(1, 6), (7,), 8, 9),
    "hevc": _NalSyntax(1, 63, range(32), (32, 33), 34, 35),
}


class AnnexBConverter:
    """Tracks one stream's parameter sets. Malformed data raises av.InvalidDataError."""

    def __init__(self, stream: av.VideoStream, sequence_filter: str) -> None:
        """`sequence_filter` is the FFmpeg bitstream filter for `filter_sequence_header`."""
        self._codec = stream.codec_context.codec.canonical_name
        self._syntax = _SYNTAXES[self._codec]
        self.has_h264_b_frames = False  # so far. Unlike in H.265, the SPS need not announce them.
        self._sequence_units: dict[int, list[bytes]] = {}  # by NAL unit type
        self._pps_units: list[bytes] = []  # oldest first, so a redefined ID has its latest value
        self._read_extradata(stream.codec_context.extradata or b"")
        self._filter = av.BitStreamFilterContext(sequence_filter, stream)
        self._filter_length_size = self._length_size

    def convert_packet(self, packet: "av.Packet[Any]") -> bytes:
        """Return the access unit without its VPS and SPS, or b"" if `packet` has no slice.

        A keyframe includes every PPS. The caller puts the sequence header before it.
        """
        if packet.has_sidedata("new_extradata"):
            self._read_extradata(bytes(packet.get_sidedata("new_extradata")))
        units, syntax = _split_units(bytes(packet), self._length_size), self._syntax
        self._store_parameter_sets(units)
        if not any(self._get_type(unit) in syntax.slice_types for unit in units):
            return b""
        self.has_h264_b_frames |= self._codec == "h264" and any(map(_starts_h264_b_frame, units))
        # A delimiter is optional, and would have to precede the sequence header.
        omitted_types = (*syntax.sequence_types, syntax.delimiter_type)
        units = [unit for unit in units if self._get_type(unit) not in omitted_types]
        if packet.is_keyframe:
            units = [pps for pps in self._pps_units if pps not in units] + units
        return _join_units(units)

    def get_sequence_header(self) -> bytes:
        """Return the latest VPS and SPS, or b"" if the stream has sent none."""
        return _join_units(self._list_sequence_units())

    def filter_sequence_header(self) -> bytes:
        """Return the sequence header after the filter, or unchanged if the filter rejects it."""
        try:
            header = _join_units(self._list_sequence_units(), self._filter_length_size)
            return b"".join(map(bytes, self._filter.filter(av.Packet(header))))
        # FFmpeg's filters are stricter than its decoders, and an SPS may exceed a 1-byte length.
        except (av.FFmpegError, OverflowError):
            return self.get_sequence_header()

    def _get_type(self, unit: bytes) -> int:
        return unit[0] >> self._syntax.type_shift & self._syntax.type_mask

    def _list_sequence_units(self) -> list[bytes]:
        types = self._syntax.sequence_types
        return [unit for unit_type in types for unit in self._sequence_units.get(unit_type, ())]

    def _store_parameter_sets(self, units: list[bytes]) -> None:
        for unit_type in self._syntax.sequence_types:
            new_units = [*dict.fromkeys(u for u in units if self._get_type(u) == unit_type)]
            if new_units:
                self._sequence_units[unit_type] = new_units
        if new_units := [u for u in units if self._get_type(u) == self._syntax.pps_type]:
            old_units = [unit for unit in self._pps_units if unit not in new_units]
            self._pps_units = (old_units + new_units)[-_MAX_PPS_COUNT:]

    def _read_extradata(self, extradata: bytes) -> None:
        self._length_size = 0  # of each unit's length prefix, in bytes; 0 for start codes
        try:
            if not extradata or extradata.startswith((_START_CODE, b"\0" + _START_CODE)):
                units = _split_units(extradata, 0)
            elif self._codec == "h264":
                self._length_size, units = (extradata[4] & 3) + 1, list(_read_avcc(extradata))
            else:
                self._length_size, units = (extradata[21] & 3) + 1, list(_read_hvcc(extradata))
        except IndexError:
            raise av.InvalidDataError(errno.EINVAL, "The extradata is truncated") from None
        self._store_parameter_sets([unit for unit in units if unit])


def _starts_h264_b_frame(unit: bytes) -> bool:
    """Whether `unit` is a slice with first_mb_in_slice 0 and slice_type 1 or 6, in Exp-Golomb."""
    is_slice = unit[0] & 31 == 1 and len(unit) > 1
    return is_slice and (unit[1] >> 4 == 0b1_010 or unit[1] >> 2 == 0b1_00111)


def _read_avcc(record: bytes) -> Iterator[bytes]:
    """Yield the parameter sets of an AVCDecoderConfigurationRecord (ISO/IEC 14496-15)."""
    offset = 5
    for count_mask in (31, 255):  # the SPS count, then the PPS count
        unit_count, offset = record[offset] & count_mask, offset + 1
        for _ in range(unit_count):
            unit, offset = _read_prefixed_unit(record, offset, 2)
            yield unit


def _read_hvcc(record: bytes) -> Iterator[bytes]:
    """Yield the NAL units of an HEVCDecoderConfigurationRecord (ISO/IEC 14496-15)."""
    array_count, offset = record[_HVCC_HEADER_BYTES - 1], _HVCC_HEADER_BYTES
    for _ in range(array_count):
        unit_count, offset = record[offset + 1] << 8 | record[offset + 2], offset + 3
        for _ in range(unit_count):
            unit, offset = _read_prefixed_unit(record, offset, 2)
            yield unit


def _read_prefixed_unit(data: bytes, offset: int, length_size: int) -> tuple[bytes, int]:
    """Return the unit whose length prefix is at `offset`, and the offset after that unit."""
    start = offset + length_size
    end = start + int.from_bytes(data[offset:start], "big")
    if end > len(data):
        raise av.InvalidDataError(errno.EINVAL, f"A NAL unit ends at byte {end} of {len(data)}")
    return data[start:end], end


def _split_units(data: bytes, length_size: int) -> list[bytes]:
    if length_size:
        units, offset = [], 0
        while offset + length_size < len(data):
            unit, offset = _read_prefixed_unit(data, offset, length_size)
            units.append(unit)
    else:
        units = [unit.rstrip(b"\0") for unit in data.split(_START_CODE)[1:]]
    return [unit for unit in units if unit]


def _join_units(units: Iterable[bytes], length_size: int = 0) -> bytes:
    return b"".join(
        (len(unit).to_bytes(length_size, "big") if length_size else b"\0" + _START_CODE) + unit
        for unit in units
    )
