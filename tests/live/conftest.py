import shutil

import pytest

from tests.live import rig
from tests.support import missing


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


@pytest.fixture
def server(tmp_path):
    if not rig.MEDIAMTX or not shutil.which("ffmpeg"):
        missing("mediamtx or ffmpeg is not installed; see .ci/install-for-cameras")
    with rig.RtspServer(tmp_path) as server:
        yield server


@pytest.fixture
def mjpeg():
    with rig.MjpegCamera() as camera:
        yield camera


@pytest.fixture
def refusing():
    """The address of a camera that is not there."""
    with rig.reserve_port() as holder:
        yield rig.rtsp_url(holder.getsockname()[1], "absent")


@pytest.fixture
def silent():
    """A port that accepts connections and says nothing."""
    with rig.reserve_port() as holder:
        holder.listen(64)
        yield holder.getsockname()[1]
