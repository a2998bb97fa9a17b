"""Telling splits from classes."""

import os

import pytest

import edgevid
from edgevid.datasets import read_dataset
from tests.datasets.tools import tree, write


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("a/1.mp4 b/ann/1.MOV b/notes.txt b/._1.mp4", "a b", ""),
        ("Train/a/1.mp4 Train/b/1.mp4 Val/a/1.mp4 test/b/1.mp4 notes/x.txt", "a b", "a"),
        ("train/a/1.mp4 train/b/1.mp4 train/labels.pkl test/b/1.mp4", "a b", "b"),
        ("val/a/1.mp4", "", "a"),
        ("bus/1.mp4 train/1.mp4", "bus train", ""),
        ("invalid/1.mp4 valid/1.mp4", "invalid valid", ""),
    ],
)
def test_layouts(tmp_path, names, train, val):
    data = read_dataset(tree(tmp_path, *names.split()))
    assert [clip.label for clip in data.train] == train.split()
    assert [clip.label for clip in data.val] == val.split()


def test_a_folder_that_could_be_a_split_or_a_class_is_not_guessed(tmp_path):
    with pytest.raises(edgevid.DataError, match="a split, or a class like 'bus'"):
        read_dataset(tree(tmp_path, "bus/mon/1.mp4", "train/mon/1.mp4", "train/tue/1.mp4"))


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    scandir = os.scandir

    def refusing(path):  # permissions would not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    tree(tmp_path, "a/1.mp4", "locked/1.mp4")
    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(edgevid.DataError, match="locked: Permission denied"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "texts",
    [
        {"train_log.txt": "epoch 1 loss 0.5\nepoch 2 loss 0.4", "val_log.txt": "epoch 1 0.6"},
        {"train_failed.txt": "a/1.mp4"},
        {"clips.csv": "file,label\na/1.mp4,x"},
        {"sources.csv": "file,start,end,label\nelsewhere.mp4,1,2,a"},
        {"train.json": '{"epochs": 3}', "val.json": "{}"},
        {"train.txt": "", "val.txt": ""},
    ],
)
def test_stray_text_files_leave_class_folders_as_they_are(tmp_path, texts):
    for name, text in texts.items():
        write(tmp_path / name, text)
    data = read_dataset(tree(tmp_path, "a/1.mp4", "b/2.mp4"))
    assert ([clip.label for clip in data.train], data.val) == (["a", "b"], [])
