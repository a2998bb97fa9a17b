"""The page, in a browser and over plain HTTP."""

import dataclasses
import http.client
import io
import json
import socket
import threading

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import edgevid
from edgevid import Camera
from edgevid.bundle import Preprocess
from edgevid.delivery import DeliveryError, Page, server
from edgevid.delivery.board import NOTHING, leaders, seen_part, whole
from edgevid.kernels import Preprocessor
from edgevid.runtime.prediction import make_prediction
from edgevid.video import draw
from edgevid.video.picture import from_array
from tests.browser import browser_page
from tests.delivery.stage import made_at, quick_model, recording, until
from tests.events.scripted import FALL, FALLS, IDLE, spec_of
from tests.live.rig import HOST, Follower, wait_until

LABEL = "<img src=x onerror=alert(1)>"
NAME = '</bdi><script>alert("a\\b")</script>\nhall'


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("video") / "a.mp4", (IDLE, 1), (FALL, 4))


def port_of(page):
    return int(page.url.rstrip("/").rpartition(":")[2])


def get(page, path, host=None):
    connection = http.client.HTTPConnection(HOST, port_of(page), timeout=30)
    connection.request("GET", path, headers={} if host is None else {"Host": host})
    reply = connection.getresponse()
    reply.body = reply.read()
    connection.close()
    return reply


@pytest.mark.slow
def test_the_page_shows_pictures_scores_and_events_as_text(stage, refusing):
    model, outlet = quick_model((LABEL, "idle", "wave")), Page(0)
    cameras = Camera(stage.url, NAME, region=(0, 0, 0.25, 1), mirror=True), refusing
    with browser_page() as page:
        with Follower(model.watch(cameras, outlets=[outlet])):
            page.goto(outlet.url)
            live, lost = page.locator(".source").nth(0), page.locator(".source").nth(1)
            live.locator("img").wait_for()
            assert live.locator(".name").text_content() == NAME
            picture, seen = (live.locator(part).bounding_box() for part in ("img", ".seen"))
            assert seen["x"] == pytest.approx(picture["x"] + 0.75 * picture["width"], abs=1)
            assert seen["width"] == pytest.approx(0.25 * picture["width"], abs=1)
            assert lost.locator(".state").text_content() == "lost"

            stage.row = FALL
            page.locator("#events tr", has_text=LABEL).first.wait_for()
            page.locator(".open", has_text=LABEL).wait_for()
            page.locator(".bar", has_text=f"{LABEL}90%").wait_for()
            assert "latency" in live.locator(".stats").text_content()
            stage.row = IDLE
            page.locator("#events tr:not(.going)").first.wait_for()
            assert page.locator("main script, img[src=x]").count() == 0
            assert "Zq9" not in page.content()
        page.get_by_text("not live").wait_for()
        assert page.faults == []


def test_metrics_are_what_prometheus_reads_and_the_picture_is_the_newest(video):
    model, page = quick_model((LABEL, "idle", "wave")), Page("0")
    with model.watch(Camera(video, NAME, region=(0, 0, 0.5, 1)), outlets=[page]) as watch:
        prediction = until(watch, lambda p: p.time >= 3)
        families = text_string_to_metric_families(get(page, "/metrics").body.decode())
        values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        picture = np.asarray(Image.open(io.BytesIO(get(page, "/picture/0.jpg").body)))
    assert values["edgevid_key_frames_total", NAME] == 31
    assert values["edgevid_events_total", NAME, LABEL] == values["edgevid_events_open", NAME] == 1
    assert (
        values["edgevid_events_total", NAME, "wave"] == values["edgevid_state", NAME, "lost"] == 0
    )
    assert values["edgevid_state", NAME, "ok"] == 1
    assert 0 < values["edgevid_latency_median_seconds", NAME] < 1 < values["edgevid_fps", NAME]
    assert made_at(picture[None])[0] >= prediction.time and picture.shape == (32, 192, 3)


def test_it_listens_on_loopback_and_answers_only_to_names_that_it_knows(video):
    with quick_model().watch(video, outlets=[page := Page(0, ["Robot.example"])]) as watch:
        next(watch)
        assert page._server.socket.getsockname()[0] == "127.0.0.1"
        port = port_of(page)
        for host in (f"localhost:{port}", "LOCALHOST.", f"[::1]:{port}", HOST, "robot.example:80"):
            assert get(page, "/picture/0.jpg", host).status == 200
        others = "rebound.example", f"{HOST}.example:{port}", "localhost.example", "a@localhost", ""
        for host in others:
            for path in ("/", "/picture/0.jpg", "/state.json", "/metrics"):
                assert get(page, path, host).status == 403
        reply = get(page, "/picture/0.jpg")
        assert reply.headers["Cross-Origin-Resource-Policy"] == "same-origin"
        assert "Access-Control-Allow-Origin" not in reply.headers
        for path in ("/picture/1.jpg", "/picture/-1.jpg", "/../page.py", "/static/page.js"):
            assert get(page, path).status == 404
        with pytest.raises(DeliveryError, match="another port"):
            quick_model().watch(video, outlets=[Page(port)])


def test_a_viewer_that_hangs_holds_up_no_prediction_and_nothing_is_drawn_unseen(video, monkeypatch):
    drawing, go_on, thumbnail = threading.Event(), threading.Event(), draw.thumbnail
    monkeypatch.setattr(
        draw, "thumbnail", lambda *a: (drawing.set(), go_on.wait(60)) and thumbnail(*a)
    )
    with quick_model().watch(video, outlets=[page := Page(0)]) as watch:
        until(watch, lambda p: p.time >= 1)
        assert not drawing.is_set()
        with socket.create_connection((HOST, port_of(page))) as viewer:
            viewer.sendall(b"GET /picture/0.jpg HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert drawing.wait(30)
            assert len(list(watch)) == 39
            go_on.set()


def test_connections_past_the_limit_are_turned_away_until_others_leave(video, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    with quick_model().watch(video, outlets=[page := Page(0)]):
        idle = [socket.create_connection((HOST, port_of(page))) for _ in range(2)]
        with pytest.raises(ConnectionError):
            get(page, "/")
        for viewer in idle:
            viewer.close()
        wait_until(lambda: not page._server._viewers)
        assert json.loads(get(page, "/state.json").body)["sources"][0]["scores"] == []


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (8080, (HOST, 8080)),
        (":80", (HOST, 80)),
        ("0.0.0.0:80", ("0.0.0.0", 80)),
        ("[::]:80", ("::", 80)),
        ("http://robot.local:80/", ("robot.local", 80)),
        *((bad, None) for bad in ("", "robot", "0.0.0.0", "70000", "-1", "a:b")),
    ],
)
def test_only_an_address_that_names_a_host_leaves_loopback(text, address):
    if address:
        assert server.parse_address(text) == address
    else:
        with pytest.raises(edgevid.UsageError, match="Cannot serve at"):
            server.parse_address(text)


@pytest.mark.parametrize("short_side", [None, 72])
@pytest.mark.parametrize("mirror", [False, True])
def test_the_outlined_part_is_what_preprocessing_reads(short_side, mirror):
    preprocess = Preprocess((64, 64), (0.0,) * 3, (1.0,) * 3, short_side=short_side)
    branch = dataclasses.replace(spec_of().branch, preprocess=preprocess)
    spec = dataclasses.replace(spec_of(), branches=(branch,))
    rows, columns = np.mgrid[:150, :250].astype(np.uint8)  # each pixel says where it is
    picture = from_array(np.dstack([columns, rows, rows]), "rgb")
    camera = Camera("a", region=(0.1, 0.2, 0.8, 0.9), mirror=mirror)
    given = Preprocessor(preprocess)(camera.view(picture))[:2]
    left, top, right, bottom = np.round(
        np.multiply(seen_part(spec, camera, picture), (250, 150) * 2)
    )
    shown = np.stack(whole(camera, picture).planes[:2])
    corners = shown[:, [int(top), int(bottom) - 1], [int(left), int(right) - 1]]
    np.testing.assert_allclose(corners, given[:, [0, -1], [0, -1]], atol=2)


def test_a_model_that_sees_nothing_happening_is_not_shown_as_sure_of_a_label():
    spec = spec_of(dataclasses.replace(FALLS, labels=("a", "b"), gated=True))
    prediction = make_prediction(spec.outputs, np.log(np.float32([0.09, 0.01])))
    assert prediction.confidence == pytest.approx(0.9)
    assert leaders(spec, prediction, 2) == [
        [(NOTHING, pytest.approx(1 / 1.1)), ("a", pytest.approx(0.09 / 1.1))]
    ]
