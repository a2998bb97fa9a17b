"""Tell a Jetson from other machines, and say which it is."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_JETPACKS = {32: "4", 34: "5", 35: "5", 36: "6", 38: "7", 39: "7"}  # by L4T's major release
_MIN_JETPACK, _MIN_L4T = (6, 1), (36, 4)  # the same release


@dataclass(frozen=True)
class Jetson:
    board: str
    l4t: str | None  # such as "36.4.3"
    jetpack: str | None  # "6.2" where its package is installed, else only "6"

    @property
    def is_supported(self) -> bool:
        """Whether this is JetPack 6.1 or later, the first with TensorRT 10.3. True if unknown."""
        if self.l4t:
            return _parse_version(self.l4t) >= _MIN_L4T
        return not self.jetpack or _parse_version(self.jetpack) >= _MIN_JETPACK


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def read(path: Path | str) -> str:
    """A system file's text, or "" where it is absent or its sensor is asleep."""
    try:
        return (ROOT / path).read_bytes().decode(errors="replace").strip("\0\n ")
    except (OSError, AttributeError):  # a sensor that answers EAGAIN reads as None
        return ""


def find_jetson() -> Jetson | None:
    # Containers hide the device tree, and NVIDIA's runtime mounts the release file into them.
    release = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", read("etc/nv_tegra_release"))
    if not release and "nvidia,tegra" not in read("proc/device-tree/compatible"):
        return None
    board = read("sys/firmware/devicetree/base/model") or "NVIDIA Jetson"
    package = re.search(
        r"^Package: nvidia-jetpack\n(?:.+\n)*?Version: ([\d.]+)", read("var/lib/dpkg/status"), re.M
    )
    jetpack = package[1] if package else _JETPACKS.get(int(release[1])) if release else None
    return Jetson(board, ".".join(release.groups()) if release else None, jetpack)
