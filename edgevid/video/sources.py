"""What to watch: a source with its name and the part of its picture that the model sees."""

import dataclasses
import os
import re
import stat
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

from edgevid.errors import UsageError, VideoError, require_choice, require_range
from edgevid.files import PathLike
from edgevid.video.passwords import has_two_hosts, redact
from edgevid.video.picture import MAX_SIDE, Picture

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "tcp")
DECODERS = ("auto", "software", "nvdec")


@dataclasses.dataclass(frozen=True, repr=False)
class Camera:
    """A source and its settings. Files and folders of frames may stand in for a camera."""

    url: PathLike | int  # an address, an index or device, a GStreamer pipeline, or a path
    name: str = ""  # in predictions and logs; by default `url`, less any password
    region: Sequence[float] | None = None  # left, top, right, bottom, as shares from 0 to 1
    mirror: bool = False  # swap left and right, after the region is cut out
    fps: float | None = None  # to ask of a local camera; or of frames that carry no times
    size: Sequence[int] | None = None  # width and height to ask of a local camera
    transport: str = "tcp"  # for RTSP; or "udp"
    timeout: float = 3.0  # seconds of silence after which the camera is lost
    verify: bool = True  # the certificate of a camera that uses TLS
    decoder: str = "auto"  # one of DECODERS; only "auto" falls back to software

    def __post_init__(self) -> None:
        if isinstance(self.url, bool) or not isinstance(self.url, str | os.PathLike | int):
            raise UsageError(
                f"A source is a path, an address or an index; got {type(self.url).__name__}."
            )
        if not self.address:
            raise UsageError("A source is empty. Give a path, an address or a camera's index.")
        object.__setattr__(self, "name", redact(self.name or self.url))
        if self.region is not None and not _is_region(self.region):
            raise UsageError(
                f"The region of {self.name} must be [left, top, right, bottom] as shares of the "
                "picture from 0 to 1, such as [0.5, 0, 1, 1] for its right half."
            )
        if self.size is not None and not _are_numbers(self.size, 2, 1, MAX_SIDE):
            raise UsageError(f"The size of {self.name} must be like [1280, 720].")
        for key, value in (("fps", 1 if self.fps is None else self.fps), ("timeout", self.timeout)):
            if not isinstance(value, int | float):
                raise UsageError(f"The {key} of {self.name} must be a number, with no quotes.")
            require_range(f"The {key} of {self.name}", value, 0.001, 10000)
        for key in ("mirror", "verify"):
            if getattr(self, key) not in (True, False):
                raise UsageError(f"{key} for {self.name} must be true or false, with no quotes.")
        require_choice(f"The transport of {self.name}", self.transport, ("tcp", "udp"))
        require_choice(f"The decoder of {self.name}", self.decoder, DECODERS)
        if self.kind == "stream":
            require_choice(f"The protocol of {self.name}", self.scheme, SCHEMES)
            # FFmpeg would take this machine for it. Only udp and tcp may listen on a bare port.
            if re.match(r"(?i)(?!udp|tcp)\w+://([^/]*@)?(:\d*)?(/|$)", redact(self.address)):
                raise UsageError(f"{redact(self.url)} names no host. Add the camera's address.")
            if has_two_hosts(self.address):
                raise UsageError(
                    f"{redact(self.url)} has an @ that may be in its password or in its path. "
                    "Write that one as %40."
                )
        if self.kind == "pipeline" and sys.platform != "linux":
            raise UsageError(
                f"{self.name} is a GStreamer pipeline, which needs Linux. "
                "Give a camera's index or address."
            )

    def __repr__(self) -> str:
        return f"Camera({redact(self.url)!r}, name={self.name!r})"

    @property
    def address(self) -> str:
        return str(self.url).strip()

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0].lower()

    @property
    def is_recording(self) -> bool:
        return self.kind in ("file", "folder")

    @property
    def kind(self) -> str:
        """One of file, folder, device, pipeline and stream. What exists on disk comes first."""
        if isinstance(self.url, int):
            return "device"
        if os.path.isdir(self.url):  # noqa: PTH112 (Path raises for a name that is too long)
            return "folder"
        if os.path.isfile(self.url):  # noqa: PTH113
            return "file"
        if re.match(r"gst:|csi:(//)?\d+$", self.address) or " ! " in self.address:
            return "pipeline"
        if re.match(r"\w\w+://", self.address):
            return "stream"
        is_device = re.match(r"\d{1,3}$|/dev/(video|v4l/)|camera:", self.address)
        return "device" if is_device or Path(self.url).parent == Path("/dev") else "file"

    @property
    def connection_settings(self) -> tuple[object, ...]:
        """Cameras for which this is equal can share one connection and one decoder."""
        size = None if self.size is None else tuple(self.size)
        return self.address, self.fps, size, self.transport, self.timeout, self.verify, self.decoder

    def view(self, picture: Picture) -> Picture:
        """The region of an upright picture, mirrored if asked. Nothing is copied."""
        planes = picture.planes
        if self.region is not None:
            left, top, right, bottom = self.region
            rows = _cut(top, bottom, picture.height, [plane.shape[0] for plane in planes])
            columns = _cut(left, right, picture.width, [plane.shape[1] for plane in planes])
            planes = tuple(p[r, c] for p, r, c in zip(planes, rows, columns, strict=True))
        if self.mirror:
            planes = tuple(plane[:, ::-1] for plane in planes)
        return picture if planes is picture.planes else dataclasses.replace(picture, planes=planes)


Source = Camera | PathLike | int


def cameras_in(sources: Iterable[Source | Sequence[Source]], **settings: Any) -> list[Camera]:
    """Each source as a Camera, with `settings` where it has none of its own.

    A .toml file stands for all that it lists.
    """
    cameras = []
    for source in sources:
        if isinstance(source, Camera):
            cameras.append(source)
        elif isinstance(source, list | tuple):
            cameras += cameras_in(source, **settings)
        elif str(source).lower().endswith(".toml") and "://" not in str(source):
            cameras += read_cameras(Path(str(source)), **settings)
        elif re.fullmatch(r"[^:]+\.(ya?ml|json|ini|conf|cfg)", str(source), re.IGNORECASE):
            raise UsageError(f"{source} is no video. List cameras in a .toml file.")
        else:
            cameras.append(Camera(cast(PathLike, source), **settings))
    if not cameras:
        raise UsageError("There is nothing to watch. Give at least one source.")
    return cameras


def one_camera(source: Source | Sequence[Source], job: str, **settings: Any) -> Camera:
    camera, *others = cameras_in([source], **settings)
    if others:
        raise UsageError(f"There are {len(others) + 1} cameras, and {job} takes one. Give one.")
    return camera


def read_cameras(path: Path, **settings: Any) -> list[Camera]:
    """The [[camera]] tables of a TOML file. Paths in it are relative to the file."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        # A UnicodeDecodeError would hold the whole file, passwords and all.
        document = tomllib.loads(path.read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise UsageError(f"{redact(path)} cannot be read ({error.strerror}).") from None
    except ValueError as error:  # its text gives a place, never the line, which may hold a password
        raise UsageError(f"{path} is not valid TOML in UTF-8 ({error}). Correct it.") from None
    tables: list[Any] = []
    for key, value in document.items():
        tables += value if key.lower() in ("camera", "cameras") and isinstance(value, list) else [0]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError(
            f'{path} must hold only cameras, each as [[camera]] with lines such as name = "door" '
            'and url = "rtsp://…" below it.'
        )
    cameras: list[Camera] = []
    for number, table in enumerate(map(_lower_keys, tables), 1):
        try:
            cameras.append(camera := _camera(settings | table, path.parent))
            if "name" in table and camera.name in [other.name for other in cameras[:-1]]:
                raise UsageError(f"Another is called {camera.name!r}. Give each its own name.")
        except UsageError as error:
            raise UsageError(f"{path}, camera {number}: {error}") from None
    return cameras


def require_file(path: PathLike) -> Path:
    """The path of a file with something in it, or a VideoError that says what else it is."""
    advice = "Give the path of a video file."
    try:
        found = Path(path).stat()
    except FileNotFoundError:
        cause = "does not exist"
        if "://" in str(path):
            cause, advice = "is not a file", "Follow a live stream with `run`."
    except (OSError, ValueError) as error:
        cause = f"cannot be read ({getattr(error, 'strerror', error)})"
    else:
        if not stat.S_ISREG(found.st_mode):
            cause = "is a folder" if stat.S_ISDIR(found.st_mode) else "is not a regular file"
        elif not found.st_size:
            cause, advice = "is empty", "Copy or record it again."
        else:
            return Path(path)
    # Raised out here, because the OSError quotes the path, which may be an address with a password.
    raise VideoError(f"{redact(path)} {cause}. {advice}")


def _camera(table: dict[str, Any], folder: Path) -> Camera:
    for key, value in table.items():
        if key in ("user", "username", "password"):
            raise UsageError('Put the login in its url, as url = "rtsp://user:password@host/path".')
        require_choice("A setting", redact(key), [f.name for f in dataclasses.fields(Camera)])
        if "\N{REPLACEMENT CHARACTER}" in str(value):
            raise UsageError(f"Its {key} has letters in another encoding. Save the file as UTF-8.")
    if "url" not in table:
        raise UsageError('It has no url. Add a line such as url = "rtsp://…".')
    camera = Camera(**table)
    if isinstance(camera.url, str) and camera.kind != "stream":
        beside = dataclasses.replace(camera, url=folder / camera.url)
        if redact(camera.url) != camera.url and not os.path.exists(beside.address):  # noqa: PTH110
            if camera.is_recording:
                raise UsageError(f"{redact(camera.url)} is no file. Start an address with rtsp://")
        elif camera.is_recording or beside.kind == "folder":
            return beside
    return camera


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


def _are_numbers(values: Any, count: int, low: float, high: float) -> bool:
    try:
        return len(values) == count and all(low <= value <= high for value in values)
    except TypeError:
        return False


def _is_region(region: Any) -> bool:
    return _are_numbers(region, 4, 0, 1) and region[0] < region[2] and region[1] < region[3]


def _cut(start: float, stop: float, full: int, stored: Sequence[int]) -> list[slice]:
    """One slice a plane, on the borders of the coarsest plane's pixels and never empty."""
    steps = [-(-full // size) for size in stored]
    coarse, count = max(steps), min(stored)
    first = min(round(start * full / coarse), count - 1)
    last = count if stop == 1 else max(round(stop * full / coarse), first + 1)
    return [slice(first * coarse // step, last * coarse // step) for step in steps]
