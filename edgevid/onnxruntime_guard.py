"""Import ONNX Runtime without letting it abort the process.

On aarch64 Linux with CPU cores offline, as in a Jetson's low-power modes, some releases fail a C++
assertion at import (1.23, the last for JetPack 6) or in the first session (1.20). Python cannot
catch SIGABRT, so on such a machine a child process tries both first. A version check would not do:
the release that fixes this is not documented, and builds from source differ.
"""

import functools
import importlib
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from edgevid.errors import DeviceError

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_RELU_MODEL_HEX = (  # y = Relu(x), in ONNX opset 18
    "08083a330a0c0a0178120179220452656c751201675a0f0a0178120a0a080801"
    "12040a020801620f0a0179120a0a08080112040a02080142040a001012"
)
_PROBE_SCRIPT = f"""
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime
onnxruntime.InferenceSession(bytes.fromhex("{_RELU_MODEL_HEX}"), None, ["CPUExecutionProvider"])
"""


def import_onnxruntime() -> ModuleType:
    """Return the `onnxruntime` module, or raise DeviceError if it would abort the process."""
    if platform.machine() == "aarch64":
        online_cpus, present_cpus = _read_cpu_list("online"), _read_cpu_list("present")
        if online_cpus != present_cpus and (crash_signal := _probe_for_crash()):
            raise DeviceError(
                f"ONNX Runtime crashes with {crash_signal.name} while CPU cores are offline "
                f"(online: {online_cpus}; present: {present_cpus}). Bring all cores online. "
                "On a Jetson, run: sudo nvpmodel -m 0"
            )
    return importlib.import_module("onnxruntime")


def _read_cpu_list(name: str) -> str:
    try:
        return (CPU_DIRECTORY / name).read_text().strip()
    except OSError:
        return ""


@functools.cache
def _probe_for_crash() -> signal.Signals | None:
    """Return the signal that kills a child process that creates a session, if one does.

    A Python exception in the child is ignored, because this process will raise it too.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-c", _PROBE_SCRIPT], capture_output=True, env=environment
    )
    return signal.Signals(-child.returncode) if child.returncode < 0 else None
