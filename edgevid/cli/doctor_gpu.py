"""The doctor's checks of the GPU path. They use it as `load` would, rather than read versions."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from edgevid.bench.tegra import Sysfs, power_mode
from edgevid.bundle import Preprocess
from edgevid.cli.finding import Finding, version
from edgevid.errors import DeviceError
from edgevid.kernels.gpu.preprocess import create_preprocess_sequence
from edgevid.runtime.cuda import has_driver
from edgevid.runtime.cuda.driver import Device
from edgevid.runtime.cuda.kernels import load_kernels
from edgevid.runtime.cuda.plans import as_device_error, import_tensorrt, logger
from edgevid.runtime.jetson import Jetson, find_jetson

_EXTRA = 'pip install ".[gpu]"'
_JETPACK = "sudo apt install nvidia-jetpack"


def gpu_findings() -> Iterator[Finding]:
    if jetson := find_jetson():
        yield from _board(jetson)
    if jetson or has_driver():
        yield _check_video_decoding()
    if not has_driver():
        if jetson:
            yield Finding("GPU", "problem", "CUDA's driver does not load", _JETPACK)
        else:
            yield Finding("GPU", "absent", "no NVIDIA driver, so models run on the CPU")
        return
    cuda = None  # the driver's major release
    try:
        gpu = Device()
    except DeviceError as error:
        fix = 'sudo usermod --append --groups video,render "$USER"' if jetson else "nvidia-smi"
        if not version("cuda-bindings"):
            fix = _EXTRA
        elif "cuda-bindings" in str(error):
            fix = 'pip install "cuda-bindings<13"'
        yield Finding("GPU", "problem", str(error), fix)
    else:
        yield Finding("GPU", "ok", f"{gpu.name}, SM {gpu.sm}, CUDA {gpu.driver[0]}.{gpu.driver[1]}")
        yield _kernels(gpu)
        gpu.close()
        cuda = gpu.driver[0]
    yield _tensorrt(jetson, cuda)
    if not jetson and not version("nvidia-ml-py"):
        yield Finding("power", "absent", "bench needs NVML to show it", "pip install nvidia-ml-py")


def _board(jetson: Jetson) -> Iterator[Finding]:
    found = f"{jetson.board}, JetPack {jetson.jetpack or 'unknown'}, L4T {jetson.l4t or 'unknown'}"
    if jetson.is_supported:
        yield Finding("Jetson", "ok", found)
    else:
        yield Finding("Jetson", "problem", f"{found}; the GPU path needs JetPack 6.1 or later")
    mode = power_mode() or "an unknown mode"
    if "power_w" in Sysfs()() or shutil.which("tegrastats"):
        yield Finding("power", "ok", f"running in {mode}; bench can read the sensors")
    else:
        found = f"running in {mode}; no sensor can be read"
        yield Finding("power", "absent", found, "sudo apt install nvidia-l4t-tools")


def _check_video_decoding() -> Finding:
    from edgevid.runtime import decoders
    from edgevid.video.hardware_decoder import HardwareDecoderError

    uses_gstreamer = decoders.needs_gstreamer_decoder()
    try:
        if uses_gstreamer:
            decoders.require_gstreamer_decoder()
        else:
            decoders.require_nvdec()
    except HardwareDecoderError as error:
        fix = decoders.format_gstreamer_install_command() if uses_gstreamer else None
        return Finding("video decoding", "absent", f"in software, because {error}", fix)
    decoder_name = "GStreamer's nvv4l2decoder" if uses_gstreamer else "NVDEC's library"
    return Finding("video decoding", "ok", f"{decoder_name} is installed")


def _kernels(gpu: Device) -> Finding:
    program = create_preprocess_sequence(Preprocess((224, 224), (0.0,) * 3, (1.0,) * 3))
    try:
        with gpu.current():
            load_kernels(gpu, [program])
    except DeviceError as error:
        if not version("triton"):
            found = "no Triton, so preprocessing and the head run on the CPU"
            return Finding(
                "GPU kernels", "absent", found, _EXTRA if sys.platform == "linux" else None
            )
        fix = "pip install --upgrade triton"
        if "cuModuleLoadData" in str(error) and gpu.driver[0] == 12:  # a ptxas as old as the driver
            fix = f'pip install "nvidia-cuda-nvcc-cu12==12.{gpu.driver[1]}.*"'
        return Finding("GPU kernels", "problem", str(error), fix)
    return Finding("GPU kernels", "ok", f"Triton {version('triton')} compiles them, and they load")


def _tensorrt(jetson: Jetson | None, cuda: int | None) -> Finding:
    try:
        with as_device_error(trt := import_tensorrt()):
            trt.Builder(logger(trt))  # which fails where it does not suit the driver
        return Finding("TensorRT", "ok", trt.__version__)
    except DeviceError as error:
        found = f"{error} Bundles run on the CPU."
    settings = Path(sys.prefix, "pyvenv.cfg")
    fix: str | None
    if not jetson:
        fix = _format_tensorrt_install_command(cuda)
    elif not jetson.is_supported:
        fix = None  # apt would reinstall the same release; the Jetson line names the upgrade
    elif "libnvdla_compiler" in found:
        fix = "sudo apt install nvidia-l4t-dla-compiler"
    elif settings.exists() and "site-packages = false" in settings.read_text():
        reveal = f"/usr/bin/python3 -m venv --system-site-packages {shlex.quote(sys.prefix)}"
        fix = f"{_JETPACK} && {reveal}"
    else:
        fix = _JETPACK
    return Finding("TensorRT", "problem", found, fix)


def _format_tensorrt_install_command(cuda_major: int | None) -> str:
    """Return the pip command that installs the TensorRT build for the driver's CUDA version."""
    if cuda_major is None:
        return "pip install --upgrade tensorrt"
    install_command = f"pip install --upgrade tensorrt-cu{cuda_major}"
    # `tensorrt` depends on the CUDA 13 build. All builds install the same modules, and pip does not
    # uninstall dependencies, so a switch must first remove every installed distribution by name.
    installed_names = [
        name
        for major in (12, 13)
        for suffix in ("", "-bindings", "-libs")
        if version(name := f"tensorrt-cu{major}{suffix}")
    ]
    if all(name.startswith(f"tensorrt-cu{cuda_major}") for name in installed_names):
        return install_command
    return f"pip uninstall --yes tensorrt {' '.join(installed_names)} && {install_command}"
