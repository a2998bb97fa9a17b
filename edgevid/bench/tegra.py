"""A Jetson's sensors: from sysfs, and from `tegrastats` for what sysfs does not show."""

import contextlib
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from edgevid.bench.sensors import INTERVAL_S, Probe, Reading
from edgevid.runtime import jetson
from edgevid.runtime.jetson import read

# The rails that add up to a board's whole draw. Its other rails are parts of these.
_TOTALS = (
    ("VIN",),  # Thor
    ("VDD_IN",),  # TX2, Xavier NX, Orin Nano, Orin NX
    ("POM_5V_IN",),  # Nano
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)
_GPUS = ("gpu", "gm20b", "gp10b", "gv11b", "ga10b")
_OFFLINE_C = -40  # a sensor that is powered down reads -256
_MB_IN_MIB = 1.048576


def _reading(milliwatts: Mapping[str, float], celsius: Mapping[str, float]) -> Reading:
    reading = {}
    if rails := next((rails for rails in _TOTALS if milliwatts.keys() >= set(rails)), None):
        reading["power_w"] = sum(milliwatts[rail] for rail in rails) / 1000
    online = {name.lower(): value for name, value in celsius.items() if value > _OFFLINE_C}
    if sensor := next((name for name in ("gpu", "tj", "cpu") if name in online), None):
        reading["temperature_c"] = online[sensor]
    return reading


def parse_tegrastats(line: str) -> Reading:
    """A rail's first figure is its draw now. The averages after it are not to be trusted."""
    rails = re.findall(r"(?<!\S)([A-Z]\w*) (\d+)(?:mW)?/\d+(?:mW)?(?=[/\s]|$)", line)
    sensors = re.findall(r"(\w+)@(-?\d+(?:\.\d+)?)C", line)
    reading = _reading({n: float(v) for n, v in rails}, {n: float(v) for n, v in sensors})
    if memory := re.search(r"\bRAM (\d+)/", line):
        reading["device_memory_mb"] = float(memory[1]) * _MB_IN_MIB
    if load := re.search(r"GR3D_FREQ (\d+)%", line):
        reading["gpu_load"] = float(load[1]) / 100
    return reading


def _find(pattern: str) -> list[Path]:
    return sorted(jetson.ROOT.glob(pattern))


def _number(path: Path) -> float | None:
    text = read(path)
    return float(text) if re.fullmatch(r"-?\d+", text) else None


class Sysfs:
    """Finds the sensors' files once, and reads them at each call."""

    def __init__(self) -> None:
        self._rails = {
            read(label): [
                label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr")
            ]
            for label in _find("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label")
        }
        self._zones = {
            read(zone / "type").partition("-")[0]: zone / "temp"
            for zone in _find("sys/class/thermal/thermal_zone*")
        }
        self._loads = [
            device / "device/load"
            for device in _find("sys/class/devfreq/*")
            if device.name.rpartition(".")[2] in _GPUS
        ]

    def __call__(self) -> Reading:
        milliwatts = {}
        for name, files in self._rails.items():
            millivolts, milliamps = map(_number, files)
            if millivolts is not None and milliamps is not None:
                milliwatts[name] = millivolts * milliamps / 1000
        zones = {name: _number(path) for name, path in self._zones.items()}
        reading = _reading(milliwatts, {n: v / 1000 for n, v in zones.items() if v is not None})
        for path in self._loads:
            if (tenths := _number(path)) is not None:
                reading["gpu_load"] = tenths / 1000
        memory = re.findall(r"^Mem(?:Total|Available): *(\d+)", read("proc/meminfo"), re.M)
        if len(memory) == 2:
            reading["device_memory_mb"] = (int(memory[0]) - int(memory[1])) * 1024 / 1e6
        return reading


@contextlib.contextmanager
def jetson_probe() -> Iterator[Probe]:
    sysfs, program = Sysfs(), shutil.which("tegrastats")
    if program is None or sysfs().keys() >= {"power_w", "gpu_load"}:
        yield sysfs
        return
    command = [program, "--interval", str(round(1000 * INTERVAL_S))]
    latest: list[Reading] = [{}]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, errors="replace"
    ) as child:

        def follow() -> None:
            for line in child.stdout or ():
                latest[0] = parse_tegrastats(line)
            latest[0] = {}

        reader = threading.Thread(target=follow, name="edgevid tegrastats", daemon=True)
        reader.start()
        try:
            yield lambda: latest[0] | sysfs()
        finally:
            child.kill()
            reader.join()


def power_mode() -> str | None:
    """Such as "MAXN_SUPER"; only its number where `nvpmodel` does not answer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5)
        if name := re.search(r"NV Power Mode: *(\S+)", answer.stdout):
            return name[1]
    number = re.search(r"pmode:(\d+)", read("var/lib/nvpmodel/status"))
    return f"mode {int(number[1])}" if number else None
