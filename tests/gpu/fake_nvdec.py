"""libnvcuvid with no decoder behind it, which the real FFmpeg inside PyAV loads and calls.

FFmpeg parses the stream, reorders frames, and manages the surfaces. For each frame, the fake
returns what software decoding of a registered video gave for the same slice data.
"""

import ctypes
import sys
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p

import av
import numpy as np

from edgevid.video.nvdec import NvdecBackend
from tests.gpu.simulator import OUT_OF_MEMORY, load_shim

H264, HEVC = 4, 8  # cudaVideoCodec
CHROMA_420 = 1  # cudaVideoChromaFormat
_KEY_BYTES = 12  # of the end of a frame's last slice


class DecodeCaps(ctypes.Structure):
    _fields_ = (
        ("codec", c_int),
        ("chroma_format", c_int),
        ("bit_depth_minus_8", c_uint),
        ("reserved", c_uint * 3),
        ("is_supported", ctypes.c_ubyte),
        ("decoder_count", ctypes.c_ubyte),
        ("output_format_mask", ctypes.c_ushort),
        ("max_width", c_uint),
        ("max_height", c_uint),
        ("max_macroblock_count", c_uint),
    )


class CreateInfo(ctypes.Structure):
    _fields_ = (("width", ctypes.c_ulong), ("height", ctypes.c_ulong))


class PictureParameters(ctypes.Structure):
    _fields_ = (
        ("size_in_macroblocks", c_int * 2),
        ("surface_index", c_int),
        ("field_flags", c_int * 3),
        ("data_size", c_uint),
        ("data", c_void_p),
    )


def free_frames_while_decoding(monkeypatch):
    """Return each unreferenced frame to FFmpeg's pool on the decoding thread, before its next call.

    FFmpeg calls cuMemAlloc with the pool's mutex held, and the fake one, unlike a real driver's,
    needs the GIL. Another thread that frees a frame holds the GIL and waits for that mutex.
    """

    def decode_and_retain(backend, *arguments, decode=NvdecBackend.decode):
        retained = vars(backend).setdefault("retained_frames", [object()])
        unreferenced_count, *counts = map(sys.getrefcount, retained)
        retained[1:] = [
            frame
            for frame, count in zip(retained[1:], counts, strict=True)
            if count > unreferenced_count
        ]
        frames = decode(backend, *arguments)
        retained += frames
        return frames

    monkeypatch.setattr(NvdecBackend, "decode", decode_and_retain)


class FakeNvdec:
    def __init__(self, driver):
        self._driver = driver
        self._frames = {}  # the end of the slice data → the decoded frame
        self.sessions = {}  # handle → its coded size, and the frame in each surface
        self.reset()
        signatures = {
            "cuvidGetDecoderCaps": (self._get_caps, POINTER(DecodeCaps)),
            "cuvidCreateDecoder": (self._create, POINTER(c_uint64), POINTER(CreateInfo)),
            "cuvidDestroyDecoder": (self._destroy, c_uint64),
            "cuvidDecodePicture": (self._decode, c_uint64, POINTER(PictureParameters)),
            "cuvidMapVideoFrame64": (
                self._map,
                c_uint64,
                c_int,
                POINTER(c_uint64),
                POINTER(c_uint),
            ),
            "cuvidUnmapVideoFrame64": (self._unmap, c_uint64, c_uint64),
        }
        callbacks = {
            name: ctypes.CFUNCTYPE(c_int, *types)(driver.guard_call(name, function))
            for name, (function, *types) in signatures.items()
        }
        self._shim = load_shim("libnvcuvid.so.1", "libavcodec", rb"cuvid[A-Z]\w+", callbacks)

    def reset(self):
        self.codecs = {H264, HEVC}
        self.max_sessions = 100
        self.swaps_chroma = False
        self.created_sizes = []

    def register_video(self, path):
        with av.open(path) as container:
            keys, frames = {}, []
            for packet in container.demux(video=0):
                keys[packet.pts] = bytes(packet)[-_KEY_BYTES:]
                frames += packet.decode()
        assert len({keys[frame.pts] for frame in frames}) == len(frames), "add noise to the video"
        self._frames |= {keys[frame.pts]: frame for frame in frames}

    def _get_caps(self, pointer):
        caps = pointer[0]
        caps.is_supported = caps.codec in self.codecs and caps.chroma_format == CHROMA_420
        caps.output_format_mask = 0b11  # NV12 and P016
        caps.max_width, caps.max_height, caps.max_macroblock_count = 4096, 4096, 65536

    def _create(self, out, info):
        if len(self.sessions) >= self.max_sessions:
            return OUT_OF_MEMORY
        self.created_sizes.append(size := (info[0].height, info[0].width))
        out[0] = max(self.sessions, default=0) + 1
        self.sessions[out[0]] = size, {}
        return 0

    def _destroy(self, session):
        del self.sessions[session]

    def _decode(self, session, pointer):
        parameters = pointer[0]
        key = ctypes.string_at(parameters.data, parameters.data_size)[-_KEY_BYTES:]
        self.sessions[session][1][parameters.surface_index] = self._frames[key]

    def _map(self, session, surface_index, address_out, pitch_out):
        (height, width), surfaces = self.sessions[session]
        frame = surfaces[surface_index]
        bit_depth = frame.format.components[0].bits
        dtype = np.dtype(np.uint8 if bit_depth == 8 else np.uint16)
        luma, *chroma = (
            np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]
            << (8 * dtype.itemsize - bit_depth)
            for plane in frame.planes
        )
        pitch_out[0] = -(-width * dtype.itemsize // 256) * 256
        surface = np.zeros((height * 3 // 2, pitch_out[0] // dtype.itemsize), dtype)
        surface[: frame.height, : frame.width] = luma
        for offset, plane in enumerate(chroma[::-1] if self.swaps_chroma else chroma):
            surface[height : height + len(plane), offset : frame.width : 2] = plane
        address_out[0] = surface.ctypes.data
        self._driver.memory[surface.ctypes.data] = surface

    def _unmap(self, session, address):
        # The real call is ordered after the work that is queued on the output stream.
        self._driver.enqueue(0, lambda: self._driver.memory.pop(address))
