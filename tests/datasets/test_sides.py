"""Training clips never pass for validation clips, and no clip is taken for another."""

import pytest

import edgevid
from edgevid.analysis.naming import held_out
from edgevid.datasets import read_dataset
from tests.datasets.tools import tree, write
from tests.events.scripted import IDLE, film, spec_of


def places(clips, root):
    return [clip.path.relative_to(root).as_posix() for clip in clips]


@pytest.mark.parametrize("header", ["", "file,label\n"])
def test_a_list_takes_the_clips_of_its_own_side(tmp_path, header):
    tree(tmp_path, "train/1.mp4", "train/2.mp4", "train/3.mp4", "val/1.mp4", "val/2.mp4")
    write(tmp_path / "train.csv", f"{header}1.mp4,a\n2.mp4,b\n3.mp4,b")
    val = write(tmp_path / "val.csv", f"{header}1.mp4,a\n2.mp4,b")
    assert places(read_dataset(val).train, tmp_path) == ["val/1.mp4", "val/2.mp4"]
    assert places(read_dataset(tmp_path).val, tmp_path) == ["val/1.mp4", "val/2.mp4"]


def test_lists_that_also_have_a_split_column_keep_their_validation_clips(tmp_path):
    tree(tmp_path / "videos", "1.mp4", "2.mp4", "3.mp4")
    write(tmp_path / "train.csv", "file,label,split\n1.mp4,a,train\n2.mp4,b,train")
    write(tmp_path / "val.csv", "file,label,split\n3.mp4,a,val")
    assert places(read_dataset(tmp_path).val, tmp_path) == ["videos/3.mp4"]


@pytest.mark.parametrize("header", ["", "file,label\n"])
def test_a_name_that_two_folders_hold_is_not_one_clip_of_two_labels(tmp_path, header):
    tree(tmp_path, "clap/1.mp4", "wave/1.mp4", "wave/2.mp4")
    with pytest.raises(edgevid.DataError, match=r"wave.1\.mp4 or .*clap.1\.mp4"):
        read_dataset(write(tmp_path / "a.csv", f"{header}1.mp4,clap\n1.mp4,wave\n2.mp4,wave"))


def test_copies_of_a_dataset_at_two_sizes_are_no_fault(tmp_path):
    tree(tmp_path, "full/1.mp4", "full/2.mp4", "small/1.mp4", "small/2.mp4")
    data = read_dataset(write(tmp_path / "a.csv", "1.mp4,clap\n2.mp4,wave"))
    assert places(data.train, tmp_path) == ["full/1.mp4", "full/2.mp4"]


def test_one_video_under_two_spellings_is_not_on_both_sides(tmp_path):
    tree(tmp_path / "videos", "1.mp4", "2.mp4")
    write(tmp_path / "train.csv", "file,label\nvideos/1.mp4,a\nvideos/2.mp4,b")
    write(tmp_path / "val.csv", "file,label\nvideos/../videos/1.mp4,a")
    with pytest.raises(edgevid.DataError, match=r"both list .*1\.mp4"):
        read_dataset(tmp_path)


def test_alerts_are_not_measured_on_training_recordings_beside_validation_clips(tmp_path):
    for name in ("hall", "take"):
        film(tmp_path / f"{name}.mp4", [IDLE] * 8)
    write(tmp_path / "train.csv", "file,start,end,label\nhall.mp4,0,1,fall")
    write(tmp_path / "val.csv", "file,label\ntake.mp4,fall")
    scored = held_out(spec_of(), tmp_path)
    assert (places(scored.val, tmp_path), scored.val_recordings) == (["take.mp4"], [])


def test_a_second_table_of_a_side_is_not_dropped(tmp_path):
    for name in ("train/hall", "train/yard", "val/door"):
        film(tmp_path / f"{name}.mp4", [IDLE] * 8)
        write(tmp_path / f"{name}.csv", f"file,start,end,label\n{name[-4:]}.mp4,0,1,fall")
    with pytest.raises(edgevid.DataError, match=r"hall\.csv and .*yard\.csv both list events"):
        read_dataset(tmp_path)
