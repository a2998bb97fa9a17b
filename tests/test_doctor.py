"""The checks of `edgevid doctor` that need no GPU driver. tests/gpu/test_jetson.py has the rest."""

import sys

import pytest

import edgevid
from edgevid.cli import doctor_gpu
from edgevid.cli.doctor_base import findings
from edgevid.cli.engine import build_ahead
from edgevid.runtime import cuda, decoders, jetson
from edgevid.runtime.cuda import driver
from edgevid.video.gstreamer import list_missing_elements
from tests.gpu.boards import ORIN_NANO, write_tree
from tests.live.gstreamer import require_gstreamer


def find_result(name):
    return next(finding for finding in findings() if finding.name == name)


@pytest.mark.parametrize(
    ("l4t", "jetpack", "expected_status"),
    [
        ("35.6.0", None, "problem"),
        ("36.3.0", None, "problem"),
        ("36.4.0", None, "ok"),
        ("38.2.1", None, "ok"),
        (None, "6.0", "problem"),
        (None, "6.1", "ok"),
        (None, None, "ok"),
    ],
)
def test_doctor_requires_jetpack_6_1(monkeypatch, tmp_path, l4t, jetpack, expected_status):
    files = {"proc/device-tree/compatible": "nvidia,tegra234\0"}
    if l4t:
        release, _, revision = l4t.partition(".")
        files["etc/nv_tegra_release"] = f"# R{release} (release), REVISION: {revision}, GCID: 1\n"
    if jetpack:
        files["var/lib/dpkg/status"] = f"Package: nvidia-jetpack\nVersion: {jetpack}+b1\n"
    monkeypatch.setattr(jetson, "ROOT", write_tree(tmp_path, files))
    result = find_result("Jetson")
    assert result.status == expected_status
    assert ("needs JetPack 6.1" in result.found) == (expected_status == "problem")


@pytest.mark.skipif(sys.platform != "linux", reason="pipelines need Linux")
def test_doctor_reports_gstreamer_without_its_plugins(monkeypatch, tmp_path):
    monkeypatch.setenv("GST_PLUGIN_SYSTEM_PATH_1_0", str(tmp_path))
    monkeypatch.setenv("GST_REGISTRY_1_0", str(tmp_path / "registry.bin"))
    result = find_result("GStreamer")
    assert result.status == "absent" and "matroskamux" in result.found
    assert "gstreamer1.0-plugins-good" in result.fix


def test_doctor_accepts_installed_gstreamer_plugins():
    require_gstreamer()
    has_parser = not list_missing_elements(["h264parse"])
    expected_fix = None if has_parser else "sudo apt install gstreamer1.0-plugins-bad"
    assert find_result("GStreamer").fix == expected_fix


@pytest.mark.parametrize("has_decoder", [False, True])
def test_doctor_names_the_packages_of_orins_decoder(monkeypatch, tmp_path, has_decoder):
    require_gstreamer()
    monkeypatch.setattr(jetson, "ROOT", write_tree(tmp_path, ORIN_NANO))
    element_name = "identity" if has_decoder else "absentdecoder"
    monkeypatch.setattr(decoders, "APT_PACKAGES", {"appsrc": "base", element_name: "vendor"})
    result = find_result("video decoding")
    expected = ("ok", None) if has_decoder else ("absent", "sudo apt install vendor")
    assert (result.status, result.fix) == expected
    assert ("GStreamer has no absentdecoder" in result.found) != has_decoder


@pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")
@pytest.mark.parametrize(("library_name", "status"), [("libc.so.6", "ok"), ("absent.so", "absent")])
def test_doctor_names_the_container_capability_that_nvdec_needs(monkeypatch, library_name, status):
    monkeypatch.setattr(doctor_gpu, "has_driver", lambda: True)
    monkeypatch.setattr(decoders, "MIN_PYAV_VERSION", 0)
    monkeypatch.setattr("edgevid.video.nvdec.LIBRARY_NAME", library_name)
    result = find_result("video decoding")
    assert result.status == status
    assert ("NVIDIA_DRIVER_CAPABILITIES" in result.found) == (status == "absent")


def test_engine_option_reports_a_missing_driver(monkeypatch, tmp_path):
    for module in (cuda, driver):
        monkeypatch.setattr(module, "has_driver", lambda: False)
    with pytest.raises(edgevid.DeviceError, match=r"no NVIDIA driver\. Copy \S+door\.edgevid"):
        build_ahead(tmp_path / "door.edgevid", "auto")
