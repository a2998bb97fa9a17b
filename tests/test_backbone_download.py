"""Pretrained weights, fetched by the real Hub client from a server on loopback."""

import hashlib
import http.server
import io
import threading

import huggingface_hub.constants
import pytest
import safetensors.torch
import timm
import torch

from edgevid import ModelError
from edgevid.models.backbone import create_timm

BACKBONE = "test_resnet"


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", len(content or b""))
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_files(monkeypatch, tmp_path):
    """The repository's files by name. The Hub cache starts empty."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server.files
        server.shutdown()


def serialize_with_torch(state_dict):
    torch.save(state_dict, buffer := io.BytesIO())
    return buffer.getvalue()


SERIALIZERS = {
    "model.safetensors": safetensors.torch.save,
    "pytorch_model.bin": serialize_with_torch,
}


@pytest.mark.parametrize(
    "filenames", [["pytorch_model.bin"], ["model.safetensors", "pytorch_model.bin"]]
)
def test_download_prefers_safetensors_and_caches_either_format(hub_files, filenames):
    networks = [timm.create_model(BACKBONE) for _ in filenames]
    for filename, network in zip(filenames, networks, strict=True):
        hub_files[filename] = SERIALIZERS[filename](network.state_dict())
    downloaded = create_timm(BACKBONE, pretrained=True)
    hub_files.clear()
    for actual in (downloaded, create_timm(BACKBONE, pretrained=True)):
        assert torch.equal(actual.layer1[0].conv1.weight, networks[0].layer1[0].conv1.weight)


def test_download_reports_a_repository_without_weights(hub_files):
    with pytest.raises(ModelError, match=r"neither model\.safetensors nor pytorch_model\.bin"):
        create_timm(BACKBONE, pretrained=True)


def test_weights_outside_the_hub_are_reported_with_their_url(hub_files):
    with pytest.raises(ModelError, match=r"Download https://\S+\.pth and pass the file"):
        create_timm("legacy_seresnet18", pretrained=True)
