"""edgevid as users get it: from a wheel, an sdist or a git address, away from this checkout."""

import json
import socket
import tarfile
import zipfile

import numpy as np
import pytest

import edgevid
from tests.formats.expected import BUNDLES, HERE, assert_as_released
from tests.formats.observe import MODES
from tests.install.routes import call
from tests.support import assert_close, assert_refused, json_lines

pytestmark = pytest.mark.slow
every_route = pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
base_routes = pytest.mark.parametrize("route", ["sdist", "git"])


def committed(source, *paths):
    return set(call("git", "ls-files", *paths, cwd=source).stdout.splitlines())


def test_the_sdist_has_what_a_build_reads_and_none_of_a_users_files(sdist, source):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    described = {"PKG-INFO", "pyproject.toml", "README.md", "CHANGELOG.md"}
    assert names == committed(source, "edgevid", "kernels", "CMakeLists.txt") | described


def test_the_wheel_has_the_package_its_types_and_its_page(installs, source):
    (wheel,) = installs("wheel").folder.parent.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = committed(source, "edgevid")
    (extension,) = names - package
    assert extension.startswith("edgevid/kernels/_native.")
    wanted = "py.typed", "kernels/_native.pyi", "delivery/static/index.html"
    assert names >= package >= {f"edgevid/{name}" for name in wanted}


@pytest.mark.parametrize(("route", "numpy"), [("sdist", "1.24."), ("git", "2.")])
def test_the_base_install_has_no_torch(installs, route, numpy):
    listed = installs(route).python("-m", "pip", "list", "--format", "json").stdout
    versions = {package["name"]: package["version"] for package in json.loads(listed)}
    assert versions["numpy"].startswith(numpy)
    assert not versions.keys() & {"torch", "timm", "onnx", "triton", "opencv-python-headless"}


@every_route
def test_released_bundles_give_what_they_gave(installs, route):
    lines = json_lines(installs(route).python("-I", HERE / "observe.py", *BUNDLES))
    for path, line in zip(BUNDLES, lines, strict=True):
        for mode in MODES:
            assert_as_released(path, line[mode], mode)


@every_route
def test_a_model_trained_from_the_wheel_runs_as_it_does_in_torch(installs, job, route):
    command = "run", "ckpt.edgevid", "new.mp4", "--exact", "--json"
    lines = json_lines(installs(route).edgevid(*command, cwd=job))
    with edgevid.load(job / "ckpt.pt", "cpu") as model:
        expected = list(model.watch(job / "new.mp4"))
    assert [line["time"] for line in lines] == [p.time for p in expected]
    assert_close([line["logits"] for line in lines], np.array([p.logits for p in expected]))


@base_routes
def test_the_base_install_has_all_that_its_commands_need(installs, job, route, tmp_path):
    for name in ("ckpt.edgevid", "clips", "new.mp4"):
        (tmp_path / name).symlink_to(job / name)
    (tmp_path / "cameras.toml").write_text('[[camera]]\nname = "door"\nurl = "new.mp4"\n')
    first, second = sorted((job / "clips" / "train" / "left").iterdir())[:2]
    for command, words, written in [
        ("--help", "edgevid demo", None),
        ("train --help", "--backbone", None),
        ("doctor", "CPU kernels", None),
        ("info ckpt.edgevid", "test_resnet", None),
        ("predict ckpt.edgevid new.mp4", "new.mp4: ", None),
        ("bench --seconds 0 --json", '"fps"', None),
        ("run ckpt.edgevid cameras.toml --serve 0 --save out.mp4", "0.00 s", "out.mp4"),
        ("eval ckpt.edgevid clips --report out.html", "left", "out.html"),
        ("scan ckpt.edgevid new.mp4 -o found", "", "found/*.json"),
        ("record mine new.mp4 --label wave --takes 1 --pause 0", "Saved", "mine/wave/*/*.mp4"),
        ("explain ckpt.edgevid new.mp4 -o why.png", "", "why.png"),
        (f"align ckpt.edgevid {first} {second} -o both.mp4", "", "both.mp4"),
    ]:
        assert words in installs(route).edgevid(*command.split(), cwd=tmp_path).stdout, command
        assert not written or next(tmp_path.glob(written)).stat().st_size, command


@base_routes
def test_a_command_that_needs_an_extra_names_it(installs, job, route, request):
    own = socket.socket()
    request.addfinalizer(own.close)
    own.bind(("127.0.0.1", 0))
    address = "{}:{}".format(*own.getsockname())
    two_streams = max(HERE.glob("*/flow/*.edgevid"))
    for extra, *command in [
        ("train", "demo"),
        ("train", "train", "clips", "-o", "other.pt"),
        ("train", "export", "ckpt.pt", "-o", "other.edgevid"),
        ("train", "compare", "clips"),
        ("train", "info", "ckpt.pt"),
        ("train", "run", "ckpt.pt", "new.mp4"),
        ("flow", "predict", two_streams, "new.mp4"),
        ("mqtt", "run", "ckpt.edgevid", "new.mp4", "--mqtt", f"mqtt://{address}"),
        ("ray", "scan", "ckpt.edgevid", "new.mp4", "-o", "found", "--ray", address),
    ]:
        assert_refused(installs(route).edgevid(*command, cwd=job, check=False), f".[{extra}]")
