"""`bench` and `doctor` on made-up boards and on none."""

import os
import shutil
import sys

import pytest

import edgevid
from edgevid.bench import benchmark, tegra
from edgevid.cli.doctor_base import findings
from edgevid.cli.engine import build_ahead
from edgevid.runtime import jetson
from tests.gpu.boards import ORIN_NANO, THOR, write_tree
from tests.gpu.tools import run_python
from tests.live.gstreamer import require_gstreamer
from tests.support import assert_refused, json_lines, run_cli

# For each sample line, from its own fields: total mW, RAM in MiB, GPU load in %, °C.
SAMPLES = [
    (1015, 717, 0, 29),
    (4520, 1180, 0, 59),
    (3140, 2020, 0, 41),
    (14025, 4722, 71, 51),
    (463 + 618 + 2936 + 309 + 3306, 14700, 0, 30.5),
    (466 + 466 + 932 + 1854, 1736, 0, 30),
    (6140, 5246, 0, 31.5),
    (466 + 933 + 310 + 2363, 1766, 0, 27.5),
    (2340 + 390 + 4025, 4321, 0, 44.343),
    (12479, 6185, 63, 53.343),
    (4824, 3452, 0, 49.031),
    (6120, 1729, 0, 43),
    (3582, 2850, 0, 46.843),
    (5139 + 3268 + 5500, 20642, 12, 47.625),
    (19780, 105265, None, 38.875),
    (16670, 2888, None, 31.625),
    (87426, 36529, None, 62.906),
]


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    return lambda files: write_tree(tmp_path, files)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """program(name, script) puts a command on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def add(name, script):
        write_tree(tmp_path, {f"bin/{name}": f"#!/bin/sh\n{script}\n"})
        (tmp_path / "bin" / name).chmod(0o755)

    return add


def test_every_published_tegrastats_line_gives_its_totals(shared):
    text = (shared / "reference" / "tegrastats-samples.txt").read_text()
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    for line, (milliwatts, mebibytes, load, celsius) in zip(lines, SAMPLES, strict=True):
        expected = {"power_w": milliwatts / 1000, "temperature_c": celsius}
        expected |= {"device_memory_mb": mebibytes * 2**20 / 1e6}
        expected |= {} if load is None else {"gpu_load": load / 100}
        assert tegra.parse_tegrastats(line) == pytest.approx(expected), line


def test_some_of_a_boards_rails_are_never_taken_for_its_total():
    assert tegra.parse_tegrastats("VDD_GPU 1962mW/1962mW VIN_SYS_5V0 5635mW/5635mW GPU@-256C") == {}


@pytest.mark.slow
def test_bench_device_jetson_reports_the_board_and_imports_no_torch(
    simulator, tiny, tmp_path, program
):
    shutil.copy(tiny().bundle, tmp_path / "door.edgevid")
    program("nvpmodel", "echo 'NV Power Mode: MAXN_SUPER'; echo 2")
    env = {"BOARD": str(write_tree(tmp_path / "root", ORIN_NANO))}
    command = "-m", "tests.gpu.boards", "bench", "--device", "jetson", "--seconds", "0"
    result = run_python(*command, "--json", env=env, cwd=tmp_path)
    (report,) = json_lines(result)
    assert "Building a TensorRT engine" in result.stderr
    expected = {
        "device": "jetson",
        "engine": "tensorrt",
        "precision": "fp16",
        "board": "NVIDIA Orin Nano Developer Kit",
        "jetpack": "6.2",
        "power_mode": "MAXN_SUPER",
        "power_w": 12.0,
        "gpu_load": 0.634,
        "temperature_c": 53.343,
        "device_memory_mb": 3072.0,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected)
    assert 1 <= report["joules_per_prediction"] / (12 / report["fps"]) < 1.5
    assert set(report["stages_ms"]) == {"upload", "gpu"}

    # With the check remembered, the driver need not interpret, and so needs no Triton itself.
    env["ONLY_RECORD"] = "1"
    result = run_python(*command[:2], "export", "door.edgevid", "--engine", env=env, cwd=tmp_path)
    assert "ready in fp16 on tensorrt (jetson)" in result.stdout
    assert "imported: []" in result.stderr
    result = run_python(*command, "door.edgevid", env=env, cwd=tmp_path)
    assert "imported: []" in result.stderr
    for words in ("JetPack 6.2", "63% load", "12.0 W for the board", "3072 MB of unified", "53 °C"):
        assert words in result.stdout


def test_tegrastats_stands_in_for_sysfs_and_is_stopped(simulator, tiny, board, program, tmp_path):
    board(THOR)
    line = "RAM 1000/125772MB (lfb 3x4MB) CPU [0%@972] tj@31.5C VIN 16670mW/8335mW"
    program("tegrastats", f"echo $$ > {tmp_path}/pid; echo '{line}'; exec sleep 600")
    with edgevid.load(tiny().bundle, "cpu") as model:
        result = benchmark(model, seconds=0.5)
    assert (result.device, result.jetpack, result.power_w) == ("cpu", "7", pytest.approx(16.67))
    assert (result.gpu_load, result.power_mode, result.temperature_c) == (None, None, 31.5)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_desktop_gpu_is_read_through_nvml(simulator, trt, tiny, board, monkeypatch):
    real = pytest.importorskip("pynvml")

    def unsupported(*_):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": {"0000:41:00.0": "gpu"}.__getitem__,
        "nvmlDeviceGetPowerUsage": {"gpu": 250_000}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda _: real.c_nvmlUtilization_t(gpu=40, memory=9),
        "nvmlDeviceGetTemperature": unsupported,
        "nvmlDeviceGetMemoryInfo": lambda _: real.c_nvmlMemory_t(total=9, free=1, used=2 * 10**9),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(real, name, answer)
    with edgevid.load(tiny().bundle, "cuda") as model:
        simulator.interprets = False
        result = benchmark(model, seconds=0)
    assert (result.device, result.gpu, result.board) == ("cuda", "Simulated GPU", None)
    readings = result.power_w, result.gpu_load, result.device_memory_mb
    assert readings == pytest.approx((250, 0.4, 2000))
    assert result.temperature_c is None


def test_off_a_jetson_it_says_so_and_names_the_devices_there(simulator, tiny, board, tmp_path):
    with pytest.raises(edgevid.DeviceError, match=r"not a Jetson.*cpu, cuda\. Use --device cuda"):
        edgevid.load(tiny().bundle, "jetson")
    assert_refused(run_cli("bench", "--device", "jetson", cwd=tmp_path), "not a Jetson", "cpu")
    assert_refused(run_cli("bench", tiny().bundle, "--device", "cuda"), "cuda", "--device cpu")


def test_a_jetson_whose_gpu_cannot_be_used_is_never_timed_as_one(
    simulator, tiny, board, monkeypatch
):
    board(ORIN_NANO)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(edgevid.DeviceError, match="TensorRT does not load"):
        edgevid.load(tiny().bundle, "jetson")
    with edgevid.load(tiny().bundle) as model:
        result = benchmark(model, seconds=0)
    assert (result.device, result.gpu, result.power_mode) == ("cpu", None, "mode 2")


@pytest.mark.parametrize("kind", ["file", "camera"])
def test_bench_follows_a_recording_as_fast_as_it_can_and_a_camera_at_its_pace(clip, tmp_path, kind):
    from tests.gpu.models import tiny_network
    from tests.support import save_and_export

    if kind == "camera":
        require_gstreamer("videotestsrc")
    files = save_and_export(tiny_network("lstm"), tmp_path / "quick", window=0.3)
    source = clip if kind == "file" else "videotestsrc is-live=true ! video/x-raw,framerate=20/1"
    with edgevid.load(files.bundle, "cpu") as model:
        result = benchmark(model, source, seconds=0)
    assert ("decode" in result.stages_ms) == (kind == "file")
    assert result.source_fps / result.realtime == pytest.approx(
        10 if kind == "file" else 20, rel=0.2
    )
    assert result.power_w is result.joules_per_prediction is None


def diagnosis():
    return {finding.name: finding for finding in findings()}


def test_doctor_finds_a_working_jetson_well(simulator, trt, board):
    board(ORIN_NANO)
    found = diagnosis()
    for name in ("Jetson", "power", "GPU", "GPU kernels", "TensorRT"):
        assert (found[name].status, found[name].fix) == ("ok", None)
    assert "JetPack 6.2, L4T 36.4.3" in found["Jetson"].found


def test_doctor_gives_the_command_for_each_fault(simulator, board, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    simulator.failing["cuModuleLoadData"] = 200
    found = diagnosis()
    assert found["TensorRT"].fix == "pip install --upgrade tensorrt-cu12"
    assert found["GPU kernels"].fix == 'pip install "nvidia-cuda-nvcc-cu12==12.9.*"'

    board(ORIN_NANO | {"pyvenv.cfg": "include-system-site-packages = false\n", "file": ""})
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("EDGEVID_CACHE", str(tmp_path / "file" / "cache"))
    simulator.failing["cuInit"] = 100
    found = diagnosis()
    assert found["TensorRT"].fix.endswith(f"--system-site-packages {tmp_path}")
    assert "usermod" in found["GPU"].fix and "NO_DEVICE" in found["GPU"].found
    assert found["cache"].status == "problem"


@pytest.mark.parametrize(
    ("installed_major", "expected_prefix"),
    [
        (12, ""),
        (13, "pip uninstall --yes tensorrt tensorrt-cu13 tensorrt-cu13-libs && "),
    ],
)
def test_doctor_uninstalls_tensorrt_built_for_another_cuda_version(
    simulator, board, monkeypatch, tmp_path, installed_major, expected_prefix
):
    for name in (f"tensorrt_cu{installed_major}", f"tensorrt_cu{installed_major}_libs"):
        write_tree(tmp_path, {f"{name}-11.0.dist-info/METADATA": f"Name: {name}\nVersion: 11.0\n"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert diagnosis()["TensorRT"].fix == f"{expected_prefix}pip install --upgrade tensorrt-cu12"


def test_engine_option_reports_why_the_gpu_is_unusable(simulator, tmp_path):
    simulator.failing["cuInit"] = 100
    with pytest.raises(edgevid.DeviceError, match=r"cuInit.*NO_DEVICE.*edgevid doctor"):
        build_ahead(tmp_path / "door.edgevid", "auto")


def test_doctor_runs_where_a_library_is_broken(tmp_path):
    write_tree(tmp_path, {"onnxruntime.py": "raise ImportError('compiled using NumPy 1.x')"})
    lines = json_lines(run_python("-m", "edgevid", "doctor", "--json", path=[tmp_path]))
    problems = {line["name"]: line["fix"] for line in lines if line["status"] == "problem"}
    assert problems == {"onnxruntime": 'pip install "numpy<2"'}
