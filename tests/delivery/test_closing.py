"""Every event that is confirmed also ends, once, for the loop and for outlets alike."""

import threading
from datetime import datetime, timezone

import pytest

import edgevid
from edgevid.runtime.outlet import Outlet
from tests.delivery.stage import Listener, act, quick_model, recording, until
from tests.events.scripted import FALL, IDLE, scripted_model
from tests.live.rig import Relay, wait_until


@pytest.fixture(scope="module")
def falling(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("falling") / "a.mkv", (IDLE, 3), (FALL, 9))


def shape(events):
    assert len({event.id for event in events}) == 1
    return [(event.label, event.end is not None) for event in events]


WHOLE = [("fall", False), ("fall", True)]


def test_a_files_last_prediction_ends_its_events(falling):
    predictions = list(scripted_model().watch(falling, outlets=[heard := Listener()]))
    assert len(predictions) == 48  # one a key frame, and no more
    assert shape(heard.events) == WHOLE and heard.closed == 1
    assert predictions[-1].events == (heard.events[1],)
    assert heard.predictions == predictions


def test_a_file_that_is_cut_short_ends_its_events_before_its_error(falling, tmp_path):
    (cut := tmp_path / "cut.mkv").write_bytes(
        falling.read_bytes()[: falling.stat().st_size * 3 // 4]
    )
    events = []
    with pytest.raises(edgevid.VideoError, match="cut short"):
        for prediction in scripted_model().watch(cut):
            events += prediction.events
    assert shape(events) == WHOLE


def test_leaving_the_loop_leaves_the_end_to_flush(falling):
    with scripted_model().watch(falling, outlets=[heard := Listener()]) as watch:
        opened = until(watch, lambda p: p.events).events
    assert [*opened, *watch.flush()] == heard.events
    assert shape(heard.events) == WHOLE
    assert watch.flush() == () and list(watch) == []


def test_a_close_from_elsewhere_gives_the_loop_the_end(falling):
    watch = scripted_model().watch(falling)
    opened = until(watch, lambda p: p.events).events
    (closer := threading.Thread(target=watch.close)).start()
    closer.join()
    (last,) = watch
    assert shape(opened + last.events) == WHOLE and not last.ready
    assert watch.flush() == ()


def test_a_watch_that_is_let_go_still_tells_its_outlets(falling):
    until(scripted_model().watch(falling, outlets=[heard := Listener()]), lambda p: p.events)
    assert shape(heard.events) == WHOLE and heard.closed == 1


def test_a_lost_camera_ends_its_event_without_waiting_for_its_return(stage):
    with Relay(stage.port) as relay:
        url = stage.url.replace(str(stage.port), str(relay.port))
        with quick_model().watch(url, outlets=[heard := Listener()]) as watch:
            before = datetime.now(timezone.utc)
            opened = act(watch, stage, FALL)
            relay.mute = True
            relay.cut()
            (ended,) = until(watch, lambda p: p.events).events
            wait_until(lambda: heard.states[0] == "ok" and "lost" in heard.states)
    assert shape(heard.events) == WHOLE and heard.events == [opened, ended]
    assert before < opened.start_utc <= ended.end_utc < datetime.now(timezone.utc)


def test_an_outlet_that_fails_leaves_none_open(falling):
    class Unwilling(Outlet):
        def open(self, spec, feeds):
            raise edgevid.UsageError("no room")

    class Forgetful(Outlet):
        def close(self):
            raise edgevid.UsageError("two were lost")

    with pytest.raises(edgevid.UsageError, match="no room"):
        scripted_model().watch(falling, outlets=[first := Listener(), Unwilling()])
    with pytest.raises(edgevid.UsageError, match="two were lost"):
        list(scripted_model().watch(falling, outlets=[Forgetful(), second := Listener()]))
    assert first.closed == second.closed == 1
    with pytest.raises(edgevid.UsageError, match="list of outlets"):
        scripted_model().watch(falling, outlets=["clips"])
