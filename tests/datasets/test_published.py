"""Datasets in the layouts that they are published in, and as spreadsheets save their lists."""

import csv
import io
import json
import os

import pytest

import edgevid
from edgevid.datasets import Span, read_dataset, read_footage
from edgevid.video.folder import frame_names
from tests.datasets.tools import tree, write

LIFT, DROP = "Lifting something, then turning it", "Dropping something"
TRAIN, VAL = [("12", DROP), ("30", DROP), ("7", LIFT)], [("41", LIFT)]


def listed(clips):
    return [(clip.path.name.removesuffix(".webm"), *clip.labels) for clip in clips]


def assert_usual(data, fps=12):
    assert (listed(data.train), listed(data.val)) == (TRAIN, VAL)
    assert {clip.fps for clip in data.train + data.val} == {fps}


def frame_folders(root, name="{:05}.jpg", count=3):
    return tree(root, *(f"{i}/{name.format(n + 1)}" for i, _ in TRAIN + VAL for n in range(count)))


def saved(rows, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def published(rows):
    return "".join(f"{name};{label}\n" for name, label in rows)


@pytest.mark.parametrize(
    "form",
    [
        published,
        saved,
        lambda rows: "\ufeff" + saved(rows, "\t", quoting=csv.QUOTE_ALL),
        lambda rows: published(rows).replace(";", ","),
        # Opened where commas separate, and saved again.
        lambda rows: saved([*line.split(","), ""][:2] for line in published(rows).splitlines()),
        lambda rows: saved([line] for line in published(rows).splitlines()),
        lambda rows: "Clips of May;\n;\n" + published(rows).replace("\n", ";\n\n"),
        lambda rows: saved([("Nr", "Geste"), *rows], ";"),
        lambda rows: saved((f"{name}.0", f" {label} ", "seen") for name, label in rows),
        lambda rows: saved([("label", "video_id", "frames"), *((b, a, 3) for a, b in rows)]),
    ],
)
def test_jester_and_something_something_v1(tmp_path, form):
    frame_folders(tmp_path / "20bn-something-something-v1")
    write(tmp_path / "something-something-v1-labels.csv", f"{LIFT}\n{DROP}\n")
    write(tmp_path / "something-something-v1-test.csv", "50\n")
    write(tmp_path / "something-something-v1-validation.csv", form(VAL))
    train = write(tmp_path / "something-something-v1-train.csv", form(TRAIN))
    assert_usual(read_dataset(tmp_path))
    assert_usual(read_footage(train))


@pytest.mark.parametrize("prefix", ["labels/", "annotations/something-something-v2-"])
def test_something_something_v2(tmp_path, prefix):
    tree(tmp_path / "20bn-something-something-v2", *(f"{i}.webm" for i, _ in TRAIN + VAL))
    write(tmp_path / f"{prefix}labels.json", json.dumps({DROP: "0", LIFT: "1"}))
    write(tmp_path / f"{prefix}test.json", '[{"id": "30"}]')
    for side, rows in (("train", TRAIN), ("validation", VAL)):
        items = [
            {"id": i, "label": "a cup", "template": name.replace("something", "[something]")}
            for i, name in rows
        ]
        write(tmp_path / f"{prefix}{side}.json", json.dumps(items))
    assert_usual(read_dataset(tmp_path))
    answers = write(tmp_path / f"{prefix}test-answers.csv", published(VAL))
    assert listed(read_dataset(answers).train) == VAL
    with pytest.raises(edgevid.DataError, match="gives no labels"):
        read_dataset(tmp_path / f"{prefix}test.json")


def test_ucf101(tmp_path, monkeypatch):
    names = [f"{c}/v_{c}_g0{g}_c0{n}.avi" for c in ("Bowling", "YoYo") for g in "18" for n in "12"]
    tree(tmp_path / "UCF-101", *names)
    lists = tmp_path / "ucfTrainTestlist"
    write(lists / "classInd.txt", "1 Bowling\r\n2 YoYo\r\n")
    for split, held in (("01", "g01"), ("02", "g08")):
        train = (f"{name} {1 + ('YoYo' in name)}\r\n" for name in names if held not in name)
        write(lists / f"trainlist{split}.txt", "".join(train))
        write(lists / f"testlist{split}.txt", "\r\n".join(n for n in names if held in n))
    monkeypatch.chdir(lists)
    for data, held in ((read_dataset(tmp_path), "g01"), (read_dataset("trainlist02.txt"), "g08")):
        assert [c.label for c in data.train + data.val] == ["Bowling"] * 2 + ["YoYo"] * 2 + [
            *("Bowling", "Bowling", "YoYo", "YoYo")
        ]
        assert {c.scene for c in data.val} == {f"v_Bowling_{held}", f"v_YoYo_{held}"}


def test_the_same_number_names_another_class_for_trn_and_for_mmaction2(tmp_path):
    root = tmp_path / "jester"
    frame_folders(root / "rawframes", "img_{:05}.jpg")
    frame_folders(root / "flow")
    write(root / "annotations/jester-v1-labels.csv", f"{LIFT}\n{DROP}")
    for name, order in (
        ("{}_videofolder", [DROP, LIFT]),
        ("jester_{}_list_rawframes", [LIFT, DROP]),
    ):
        for side, rows in (("val", VAL), ("train", TRAIN)):
            text = "\n".join(f"{i} 3 {order.index(label)}" for i, label in rows)
            source = write(root / f"{name.format(side)}.txt", text)
        assert_usual(data := read_dataset(source))
        assert data.train[0].path.parent.name == "rawframes"
    write(root / "category.txt", "b\na")
    assert listed(read_dataset(root / "train_videofolder.txt").val) == [("41", "a")]


@pytest.mark.parametrize("separator", [" ", ",", ";", "\t"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "7 30 1\n12 30 0", [(("b",), None), (("a",), None)]),
        ("a.txt", "7 30 1 2\n12 30 0 2", [(("b", "c"), None), (("a", "c"), None)]),
        (
            "a.txt",
            "/old/disk/7 30 0 1 2\n/old/disk/12 30 0",
            [(("a", "b", "c"), None), (("a",), None)],
        ),
        ("a.txt", "7 5 10 1\n7 0 25 2", [(("b",), Span(0.2, 0.6)), (("c",), Span(0, 1))]),
        ("segments.txt", "7 6 15 1\n7 6 15 2", [(("b", "c"), Span(0.2, 0.6))]),
        ("a.txt", "x.mp4 2\ny.mp4 0 1", [(("c",), None), (("a", "b"), None)]),
    ],
)
def test_lists_of_numbers(tmp_path, name, text, expected, separator):
    tree(frame_folders(tmp_path / "data", count=30), "x.mp4", "y.mp4")
    write(tmp_path / "label_map.txt", "a\nb\nc\n")
    data = read_dataset(write(tmp_path / name, text.replace(" ", separator)))
    assert [(clip.labels, clip.span) for clip in data.train] == sorted(expected)


def test_numbers_with_no_class_list_take_their_folders_names_or_stay_numbers(tmp_path):
    tree(tmp_path / "videos", "wave/a b.mp4", "clap/c.mp4", "clap/d.mp4")
    for text, labels in [
        ("wave/a b.mp4 0\nclap/c.mp4 1", ["clap", "wave"]),
        ("wave/a b.mp4 0\nclap/c.mp4 1\nclap/d.mp4 2", ["0", "1", "2"]),
    ]:
        assert [c.label for c in read_dataset(write(tmp_path / "a.txt", text)).train] == labels


@pytest.mark.parametrize(
    ("text", "names", "words"),
    [
        ("7 3 1\n12 3 2", "a\nb", "from 1 to 2, and .* names 2"),
        ("7 3 0\n12 3 1", "My classes\na\nb", "from 0 to 1, and .* names 3"),
        ("7 3 0\n12 3 1\n30 1", "a\nb", "Line 3 .* count of frames and a class"),
        ("7;a\n12;b\n30\n41;a", "a\nb", "Line 3 .* does not give a name"),
        ("8;a\n9;b", "a\nb", "No clip that .* such as '9', is in or below"),
        ('[{"id": "7", "template": "a"', "a\nb", "not whole JSON"),
    ],
)
def test_a_faulty_list_is_named_with_its_fault(tmp_path, text, names, words):
    write(frame_folders(tmp_path) / "label_map.txt", names)
    with pytest.raises(edgevid.DataError, match=words):
        read_dataset(write(tmp_path / "train.txt", text))


def test_a_partial_download_is_counted_and_each_folder_is_listed_once(
    tmp_path, caplog, monkeypatch
):
    tree(tmp_path / "videos", *(f"{i}.webm" for i in range(0, 3000, 2)))
    source = write(tmp_path / "a.csv", published((f"{i:,}", "ab"[i % 3 > 0]) for i in range(3000)))
    scandir, scanned = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(path) or scandir(path))
    assert len(read_dataset(source).train) == 1500
    assert "1500 of the 3000 clips" in caplog.text
    assert len(scanned) < 6


CHARADES = [
    ["id", "subject", "scene", "script", "objects", "actions", "length"],
    ["AB1CD", "S1", "Hall", "In, then out.", "door;bag", "c001 2.00 9.50;c000 3.00 11.00", "10.25"],
    ["EF2GH", "S2", "Hall", "Nothing.", "", "", "20.00"],
    ["IJ3KL", "S1", "Stairs", "Up.", "door", "c001 1.00 4.00;c000 30.00 5.00", "5.00"],
]


@pytest.mark.parametrize(
    "form",
    [
        saved,
        lambda rows: saved([[*row[:-1], row[-1].replace(".", ","), "1"] for row in rows], ";"),
        lambda rows: saved(
            [*(part for cell in row for part in cell.split(";")), ""] for row in rows
        ),
    ],
)
def test_charades(tmp_path, form):
    tree(tmp_path / "Charades_v1_480", *(f"{n}{row[0]}.mp4" for row in CHARADES for n in ("", "T")))
    write(
        tmp_path / "Charades/Charades_v1_classes.txt", "c000 Holding a bag\nc001 Opening a door\n"
    )
    write(tmp_path / "Charades/Charades_v1_objectclasses.txt", "o000 None\no001 bag\n")
    write(tmp_path / "Charades/Charades_v1_train.csv", form(CHARADES))
    tests = [CHARADES[0], *([f"T{row[0]}", *row[1:]] for row in CHARADES[1:])]
    write(tmp_path / "Charades/Charades_v1_test.csv", form(tests))
    data = read_dataset(tmp_path)
    bag, door = data.labels
    assert (bag, door, data.multi_label) == ("Holding a bag", "Opening a door", True)
    assert [(c.labels, c.span, c.scene) for c in data.train if c.labels] == [
        ((door, bag), (2, 9.5), "S1"),
        ((bag, door), (3, 10.25), "S1"),
        ((door,), (1, 4), "S1"),
    ]
    assert [(c.labels, c.span) for c in data.val] == [
        ((door, bag), None),
        ((), None),
        ((door,), None),
    ]
    assert [recording.seconds for recording in data.val_recordings] == [10.25, 20, 5]


def test_flow_beside_a_clips_frames_is_not_taken_for_them():
    flow = ["flow_x_00001.jpg", "flow_y_00001.jpg"]
    assert frame_names([*flow, "img_00001.jpg"]) == ["img_00001.jpg"]
    assert frame_names(flow) == flow
