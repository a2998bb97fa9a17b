"""Events and states reach a real broker, through its restarts."""

import signal
import subprocess
import sys
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid import Camera
from edgevid.delivery import DeliveryError, Mqtt, mqtt
from tests.delivery.broker import PASSWORD, Broker, Subscriber
from tests.delivery.stage import Listener, act, quick_model, recording
from tests.events.scripted import FALL, IDLE, WAVE
from tests.live.rig import HOST, Relay, certify, reserve_port, wait_until
from tests.support import assert_refused, run_cli

WORKING = "ok", "overloaded"  # as a camera is while a test does not iterate its watch


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path, f"persistence true\npersistence_location {tmp_path}/\n") as running:
        yield running


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("video") / "a.mp4", *[(FALL, 1), (WAVE, 1)] * 15)


def arrives(subscriber, heard):
    expected = [event.as_dict() for event in heard.events]
    assert expected
    wait_until(lambda: len(subscriber.events()) >= len(expected), 30)
    assert subscriber.events() == expected


def test_an_event_raised_while_the_broker_is_down_arrives_after_it_is_back(
    broker, stage, caplog, monkeypatch
):
    monkeypatch.setattr(mqtt, "GRACE_S", 0.2)
    caplog.set_level("DEBUG")
    Subscriber(broker, "nurse").close()
    outlets = [heard := Listener(), Mqtt(broker.url)]
    with quick_model().watch(Camera(stage.url, "door"), outlets=outlets) as watch:
        broker.stop()
        act(watch, stage, FALL)
        act(watch, stage, IDLE)
        broker.start()
        with Subscriber(broker, "nurse") as subscriber:
            arrives(subscriber, heard)
            subscriber.says("home/status", "online")
            subscriber.says("home/door/state", *WORKING)
    assert subscriber.events()[0]["start_utc"].endswith("Z")
    assert "Events wait" in caplog.text and "Zq9" not in caplog.text


def test_what_a_silent_broker_never_confirmed_is_sent_again(broker, stage, monkeypatch):
    monkeypatch.setattr(mqtt, "GRACE_S", 0.2)
    with Relay(broker.port) as relay, Subscriber(broker) as subscriber:
        outlets = [heard := Listener(), Mqtt(broker.url.replace(str(broker.port), str(relay.port)))]
        with quick_model().watch(Camera(stage.url, "door"), outlets=outlets) as watch:
            relay.mute = True
            act(watch, stage, FALL)
            act(watch, stage, WAVE)
            assert not subscriber.events()
            relay.cut()
            relay.mute = False
        arrives(subscriber, heard)  # the end that closing gave, too
        subscriber.says("home/door/state", "offline")
        subscriber.says("home/status", "offline")


def test_a_broker_that_starts_late_is_told_the_states_and_then_the_events(
    broker, stage, monkeypatch
):
    monkeypatch.setattr(mqtt, "GRACE_S", 40)
    broker.stop()
    outlets = [heard := Listener(), outlet := Mqtt(broker.url)]
    with quick_model().watch(Camera(stage.url, "door"), outlets=outlets) as watch:
        act(watch, stage, FALL)
        broker.start()
        with Subscriber(broker) as subscriber:  # with no session, so it needs the grace
            subscriber.says("home/door/state", *WORKING)
            assert not subscriber.events()
            outlet._release_at = 0
            watch.close()
            arrives(subscriber, heard)


def test_names_and_labels_stay_one_level_of_a_topic(broker, video):
    model, name = quick_model(("#", "idle", "up/+\0é")), "$SYS/hall 1%"
    with Subscriber(broker) as subscriber:
        list(model.watch(Camera(video, name), outlets=[heard := Listener(), Mqtt(broker.url)]))
        arrives(subscriber, heard)
    assert len(heard.events) == 60
    assert {topic for topic, _ in subscriber.messages} == {
        "home/status",
        "home/%24SYS%2Fhall 1%25/event/%23",
        "home/%24SYS%2Fhall 1%25/event/up%2F%2B%00é",
    }


@given(st.text())
def test_any_name_can_be_read_back_from_its_topic(name):
    level = mqtt.topic_level(name)
    assert unquote(level) == name and level.isprintable() and not set(level) & set("/+#$")


def test_a_killed_process_leaves_its_will(broker, bundle, stage):
    command = [sys.executable, "-m", "edgevid", "run", bundle, stage.url, "--mqtt", broker.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with Subscriber(broker) as subscriber, subprocess.Popen(command, **pipes) as process:
        try:
            subscriber.says("home/status", "online")
            wait_until(lambda: set(WORKING) & {text for _, text in subscriber.messages}, 30)
        finally:
            process.send_signal(signal.SIGKILL)
        subscriber.says("home/status", "offline")
        assert "Zq9" not in process.stdout.read() + str(subscriber.messages)


def test_a_wrong_password_is_refused_at_once_and_not_shown(broker, bundle, video):
    result = run_cli("run", bundle, video, "--mqtt", broker.url.replace(PASSWORD, "Zq9/#?@x"))
    assert_refused(result, "refused", "user name and password", broker.port)
    assert "Zq9" not in result.stderr


def test_events_that_never_reach_a_broker_are_counted_in_an_error(video, monkeypatch, caplog):
    for name, value in {"PATIENCE_S": 0.2, "GRACE_S": 0, "MAX_WAITING": 10}.items():
        monkeypatch.setattr(mqtt, name, value)
    with reserve_port() as holder, pytest.raises(DeliveryError, match=r"^60 announcements"):
        list(quick_model().watch(video, outlets=[Mqtt(f"{HOST}:{holder.getsockname()[1]}")]))
    assert caplog.text.count("oldest are dropped") == 1


def test_tls_needs_a_certificate_that_is_trusted(tmp_path, video, monkeypatch):
    certificate, key = certify(tmp_path)
    with Broker(tmp_path, f"certfile {certificate}\nkeyfile {key}\n") as broker:
        url = broker.url.replace("mqtt", "MQTTS")
        with pytest.raises(DeliveryError, match="not trusted"):
            quick_model().watch(video, outlets=[Mqtt(url)])
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        # The loop would raise if the broker had not confirmed each event.
        assert any([p.events for p in quick_model().watch(video, outlets=[Mqtt(url)])])  # noqa: C419


@pytest.mark.parametrize(
    "url",
    [
        *("http://u:Zq9@a", "mqtt://u:Zq9", "mqtt://u:Zq9@", "u:Zq9@a/b/#", "mqtt://a?pwd=Zq9"),
        *("mqtt://u:Zq9@10.0..2", ""),
    ],
)
def test_a_bad_address_is_refused_without_its_password(url):
    expected_cause = "The prefix in" if url.endswith("#") else "address must be like"
    with pytest.raises(edgevid.UsageError, match=expected_cause) as caught:
        Mqtt(url)
    assert "Zq9" not in str(caught.value) and caught.value.__context__ is None
