"""Long recordings and their table of events."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.datasets import Event, Recording, Span, read_dataset
from edgevid.datasets.origin import recall_clips, remember_clips
from edgevid.datasets.recordings import cut_clips
from edgevid.datasets.times import parse_time
from tests.datasets.tools import write
from tests.support import moving_frames, write_video

CLEAN = "file,start,end,label\nhall.mp4,2.5,5,fall\nhall.mp4,83.5,90,sit down\nidle.mp4,,,\n"
EVENTS = {"hall.mp4": [("fall", 2.5, 5), ("sit down", 83.5, 90)], "idle.mp4": []}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """100 seconds."""
    write_video(path := tmp_path_factory.mktemp("long") / "v.mp4", moving_frames(200, 32, 32), 2)
    return path


@pytest.fixture
def folder(video, tmp_path):
    for name in EVENTS:
        shutil.copy(video, tmp_path / name)
    return tmp_path


def events(recordings):
    return {r.path.name: [(e.label, e.start, e.end) for e in r.events] for r in recordings}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\nFile;Start;End;Label\nhall.mp4;2,5;5;fall\nhall.mp4;83,5;90,0;sit down\nidle.mp4",
        CLEAN.replace(",", "\t").replace("83.5", "1:23.5").replace("90", "0:01:30"),
        CLEAN.replace("2.5", '"2,5"').replace("83.5", '"01:23,500"'),
        "Falls in May,,,\n,,,\n\n" + CLEAN.replace("\nidle", "\n,,,\n\nidle"),
        CLEAN.replace(",", " , ").replace("hall.mp4 , 2.5", "HALL.MP4,2.5 s"),
        CLEAN.replace("hall.mp4", "hall").replace("idle.mp4", r"C:\Users\ann\idle.mp4"),
        CLEAN + "hall.mp4,2.5,5,Fall\nhall.mp4,2.5,5,fall\nidle.mp4,1,4,Background\n",
        "id,Action,notes,End (s),Video name,start_time\n"
        '1,sit  down,"slow,\nodd",90,hall.mp4,83.5\n2,fall,,5,hall.mp4,2.5\n3,,,,idle.mp4,',
        "file,start_ms,duration_ms,label\n"
        "hall.mp4,2500,2500,fall\nhall.mp4,83500,6500,sit down\nidle",
    ],
)
def test_every_form_gives_the_same_events(folder, text):
    table = write(folder / "Events.CSV", text)
    for data in (read_dataset(table), read_dataset(folder)):
        assert events(data.train_recordings) == EVENTS
        assert data.labels == ("background", "fall", "sit down")
        assert [recording.seconds for recording in data.train_recordings] == [100, 100]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("yard.mp4,1,2,fall", "Line 5 .* 'yard.mp4', which is not in"),
        (",1,2,fall", "Line 5 .* names no file"),
        ("hall.mp4,1,,fall", "Line 5 .* only one of start and end"),
        ("hall.mp4,1,2,", "Line 5 .* no label"),
        ("hall.mp4,4,2,fall", "Line 5 .* starts at 4 s and ends at 2 s"),
        ("hall.mp4,01:23:00,01:30:00,fall", r"Line 5 .*4980 s\), but hall.mp4 lasts 100.0 s"),
        ("hall.mp4,-1,2,fall", "Line 5 .* start '-1', which is not a time"),
        ("hall.mp4,1,nan,fall", "Line 5 .* end 'nan', which is not a time"),
        ("hall.mp4,2,5,7,5,fall", "Line 5 .* more cells than the header"),
        ('hall.mp4,"2,5","3,250",fall', "Line 5 .* decimal mark or a thousands mark"),
    ],
)
def test_a_faulty_row_is_named_with_its_fault(folder, row, words):
    with pytest.raises(edgevid.DataError, match=words):
        read_dataset(write(folder / "events.csv", CLEAN + row))


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("", "seems to give times"),
        ("Datei,Beginn,Ende,Aktion", "seems to give times"),
        ("file,start_frame,end_frame,label", "in frames"),
        ("file,start,Ende,label", "the header file,start,end,label"),
        ("file,Beginn,Ende,label", "Beginn"),
        ("file,start,end,Aktion", "no column of labels"),
    ],
)
def test_times_are_never_dropped_for_want_of_a_header(folder, header, words):
    with pytest.raises(edgevid.DataError, match=words):
        read_dataset(write(folder / "events.csv", header + CLEAN[CLEAN.index("\n") :]))


def test_a_name_that_two_folders_hold_is_not_guessed(folder):
    for camera in ("a", "b"):
        (folder / camera).mkdir()
        shutil.copy(folder / "hall.mp4", folder / camera / "yard.mp4")
    write(folder / "events.csv", CLEAN + r"a\yard.mp4,1,2,fall")
    assert read_dataset(folder).train_recordings[0].path == folder / "a" / "yard.mp4"
    with pytest.raises(edgevid.DataError, match=r"a/yard\.mp4 or .*b/yard\.mp4"):
        read_dataset(write(folder / "events.csv", CLEAN + "yard.mp4,1,2,fall"))


def test_a_recording_is_one_scene_on_one_side(folder):
    split = "file,start,end,label,split\nhall.mp4,1,2,a,Training\nhall.mp4,3,4,b,\nidle,,,,val\n"
    data = read_dataset(write(folder / "events.csv", split))
    assert [{c.scene for c in side} for side in (data.train, data.val)] == [
        {str(folder / name)} for name in EVENTS
    ]
    with pytest.raises(edgevid.DataError, match=r"Line 5 .* second split"):
        read_dataset(write(folder / "events.csv", split + "hall.mp4,5,6,a,val"))
    write(folder / "train.csv", CLEAN)
    write(folder / "val.csv", "file,start,end,label\nidle.mp4,1,2,fall")
    with pytest.raises(edgevid.DataError, match=r"both list .*idle\.mp4"):
        read_dataset(folder)


def test_train_and_val_folders_may_each_hold_a_table(folder):
    for side, name, label in (("train", "hall.mp4", "fall"), ("val", "idle.mp4", "FALL")):
        write(folder / side / "events.csv", f"file,start,end,label\n1.mp4,1,2,{label}")
        (folder / name).rename(folder / side / "1.mp4")
    data = read_dataset(folder)
    assert events(data.val_recordings) == {"1.mp4": [("fall", 1, 2)]}
    assert data.val_recordings[0].path.parent.name == "val"


def test_the_falls_table_reads_as_its_authors_wrote_it(shared):
    data = read_dataset(shared / "data/streams/falls.csv")
    assert events(data.train_recordings)["fall_s4_03.mp4"] == [
        ("Walking", 0, 1.7),
        ("Falling (FW)", 1.7, 6),
    ]
    assert [clip.labels for clip in data.train[:4]] == [
        ("Walking",),
        ("Drinking", "Standing"),
        ("Standing", "Drinking"),
        ("Falling (BW)",),
    ]
    assert (len(data.train), data.multi_label) == (8, True)


@given(st.lists(st.tuples(st.integers(0, 980), st.integers(1, 20), st.sampled_from("ab"))))
def test_background_clips_overlap_no_event_and_no_other(tmp_path_factory, marks):
    marked = tuple(Event(name, start, start + length) for start, length, name in sorted(set(marks)))
    clips = cut_clips([Recording(tmp_path_factory.getbasetemp(), 1000, marked, "scene")])
    busy = {second for event in marked for second in range(event.start, event.end)}
    background = [clip.span for clip in clips if not clip.labels]
    assert {(c.label, *c.span) for c in clips if c.labels} == {
        (e.label, e.start, e.end) for e in marked
    }
    assert 0 < len(background) <= 200
    for span, following in zip(background, [*background[1:], Span(1000, 1001)], strict=True):
        assert span.end <= following.start + 1e-5
        assert not any(span.start - 1 + 1e-5 < second < span.end - 1e-5 for second in busy)


@given(st.integers(0, 10**8), st.sampled_from([".,", ",.", ". ", ",\xa0"]))
def test_any_time_reads_back(milliseconds, marks):
    seconds, (decimal, group) = milliseconds / 1000, marks
    clock = f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{seconds % 60:06.3f}"
    forms = [clock, f"{seconds:.3f}", f"{seconds:,.3f}", f"{milliseconds:,} ms"]
    for text in forms:
        text = text.translate({ord("."): decimal, ord(","): group})
        assert parse_time(text, decimal) == pytest.approx(seconds, abs=1e-6), text


def test_spans_are_remembered_for_export(folder):
    clips = read_dataset(write(folder / "events.csv", CLEAN)).train[:3]
    remember_clips("spans", clips[:1], clips[1:])
    recalled = [(c.path, c.labels, c.span) for side in recall_clips("spans") for c in side]
    assert recalled == [(c.path, c.labels, c.span) for c in clips]
