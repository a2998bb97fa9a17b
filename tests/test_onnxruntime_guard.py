"""A Jetson with offline CPU cores, where ONNX Runtime can abort the process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgevid import onnxruntime_guard
from tests.support import assert_refused, json_lines

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guard reads Linux's sysfs")

ROOT = Path(__file__).parents[1]
BUNDLE = ROOT / "tests/formats/0.1.0/avg.edgevid"
ABORTING_MODULES = {
    "import": "import os; os.abort()",
    "session": "import os; InferenceSession = lambda *_: os.abort()",
}
SETUP_SCRIPT = """
import pathlib, platform, sys
from edgevid import onnxruntime_guard
platform.machine = lambda: "aarch64"
onnxruntime_guard.CPU_DIRECTORY = pathlib.Path(sys.argv.pop(1))
"""
CLI_SCRIPT = "from edgevid.cli import main; main()"


@pytest.fixture
def run_on_jetson(tmp_path):
    """Run Python on 12 aarch64 cores. `module_source` replaces the onnxruntime package."""

    def run(script, *arguments, module_source=None, online_cpus="0-7"):
        (tmp_path / "online").write_text(f"{online_cpus}\n")
        (tmp_path / "present").write_text("0-11\n")
        if module_source:
            (tmp_path / "onnxruntime.py").write_text(module_source)
        command = [sys.executable, "-c", SETUP_SCRIPT + script, tmp_path, *arguments]
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)

    return run


@pytest.mark.parametrize("stage", ABORTING_MODULES)
def test_predict_reports_offline_cores_if_onnxruntime_aborts(run_on_jetson, clip, stage):
    result = run_on_jetson(
        CLI_SCRIPT, "predict", BUNDLE, clip, module_source=ABORTING_MODULES[stage]
    )
    assert_refused(result, "SIGABRT", "online: 0-7; present: 0-11", "nvpmodel")
    assert "Upgrade onnxruntime" not in result.stderr


def test_predict_runs_with_offline_cores_if_onnxruntime_works(run_on_jetson, clip):
    (prediction,) = json_lines(run_on_jetson(CLI_SCRIPT, "predict", BUNDLE, clip, "--json"))
    assert prediction["label"] in ("clap", "point", "wave")


@pytest.mark.needs_torch
def test_export_reports_offline_cores_if_onnxruntime_aborts(run_on_jetson, tmp_path):
    arguments = "export", BUNDLE.with_suffix(".pt"), "-o", tmp_path / "model.edgevid"
    result = run_on_jetson(CLI_SCRIPT, *arguments, module_source=ABORTING_MODULES["import"])
    assert_refused(result, "SIGABRT", "nvpmodel")


def test_probe_creates_a_session_in_the_installed_onnxruntime():
    # The guard ignores exceptions in the probe, so an invalid model would disable it silently.
    subprocess.run([sys.executable, "-c", onnxruntime_guard._PROBE_SCRIPT], check=True)


@pytest.mark.parametrize(("online_cpus", "expected_import_count"), [("0-11", 1), ("0-7", 2)])
def test_probe_runs_once_and_only_with_offline_cores(
    run_on_jetson, tmp_path, online_cpus, expected_import_count
):
    source = f"with open({str(tmp_path / 'imports')!r}, 'a') as log: log.write('import ')"
    script = "onnxruntime_guard.import_onnxruntime(); onnxruntime_guard.import_onnxruntime()"
    result = run_on_jetson(script, module_source=source, online_cpus=online_cpus)
    assert result.returncode == 0, result.stderr
    assert len((tmp_path / "imports").read_text().split()) == expected_import_count


def test_doctor_reports_offline_cores_and_still_checks_the_gpu(run_on_jetson):
    result = run_on_jetson(CLI_SCRIPT, "doctor", "--json", module_source=ABORTING_MODULES["import"])
    findings = {finding["name"]: finding for finding in json_lines(result)}
    assert findings["onnxruntime"]["status"] == "problem"
    assert findings["onnxruntime"]["fix"] == "sudo nvpmodel -m 0"
    assert {"cameras", "GPU"} <= set(findings)
