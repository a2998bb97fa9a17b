"""The doctor's checks. They must work where other things do not, so each imports for itself."""

import importlib
import platform
import sys
import tempfile
from collections.abc import Iterator

from edgevid.cli.finding import Finding, version
from edgevid.errors import DeviceError
from edgevid.files import cache_dir
from edgevid.onnxruntime_guard import import_onnxruntime


def findings() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("edgevid", "ok", f"{version('edgevid') or 'not installed'}, {python}")
    yield (numpy_finding := _imports("numpy"))
    yield _imports("onnxruntime")
    yield (kernels_finding := _cpu_kernels())
    yield (av_finding := _imports("av"))
    missing = [name for name in ("torch", "timm", "onnx") if not version(name)]
    if missing:
        found = f"no {', '.join(missing)}: needed to train and export, not to run a bundle"
        yield Finding("training", "absent", found, 'pip install ".[train]"')
    else:
        yield Finding("training", "ok", f"torch {version('torch')}, timm {version('timm')}")
    yield _cache()
    if numpy_finding.status == kernels_finding.status == "ok":  # the remaining checks import both
        if av_finding.status == "ok":
            yield from _cameras()
        from edgevid.cli.doctor_gpu import gpu_findings

        yield from gpu_findings()


def _imports(name: str) -> Finding:
    try:
        module = import_onnxruntime() if name == "onnxruntime" else importlib.import_module(name)
        return Finding(name, "ok", module.__version__)
    except DeviceError as error:
        return Finding(name, "problem", str(error), "sudo nvpmodel -m 0")
    except Exception as error:  # a binary that does not suit its neighbours can raise anything
        fix = '"numpy<2"' if "NumPy 1" in str(error) else f"--force-reinstall {name}"
        return Finding(name, "problem", _first_line(error), f"pip install {fix}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _cpu_kernels() -> Finding:
    try:
        from edgevid.kernels import instruction_sets
    except ImportError as error:
        return Finding("CPU kernels", "problem", _first_line(error), "pip install --editable .")
    return Finding("CPU kernels", "ok", instruction_sets()[0])


def _cache() -> Finding:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        found = f"{cache_dir()} cannot be written ({error.strerror}), so each start repeats work"
        return Finding("cache", "problem", found, "export EDGEVID_CACHE=/a/folder/of/yours")
    return Finding("cache", "ok", str(cache_dir()))


def _cameras() -> Iterator[Finding]:
    from edgevid.video.cameras import list_cameras

    cameras = list_cameras()
    yield Finding("cameras", "ok" if cameras else "absent", "; ".join(cameras) or "none attached")
    if sys.platform == "linux":
        yield _check_gstreamer()


def _check_gstreamer() -> Finding:
    from edgevid.video.gstreamer import REQUIRED_ELEMENTS, list_missing_elements

    missing_names = list_missing_elements([*REQUIRED_ELEMENTS, "h264parse"])
    if not missing_names:
        return Finding("GStreamer", "ok", "installed")
    if missing_names == ["h264parse"]:
        found = "no h264parse: needed only for pipelines that decode H.264"
        return Finding("GStreamer", "absent", found, "sudo apt install gstreamer1.0-plugins-bad")
    packages = " ".join(f"gstreamer1.0-plugins-{name}" for name in ("base", "good", "bad"))
    found = f"no {', '.join(missing_names)}: needed only for CSI cameras and pipelines"
    return Finding("GStreamer", "absent", found, f"sudo apt install {packages}")
