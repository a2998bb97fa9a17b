"""Atomic writes."""

import errno
import re

import pytest

from edgevid import UsageError
from edgevid.files import atomic


def test_atomic_replaces_the_file_only_on_success(tmp_path):
    with atomic(path := tmp_path / "model.pt") as scratch:
        scratch.write_text("new")
        assert not path.exists()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


def test_atomic_names_the_input_that_failed(tmp_path):
    absent = tmp_path / "absent.mp4"
    expected = re.escape(f"Cannot access {absent}: No such file")
    with pytest.raises(UsageError, match=expected), atomic(tmp_path / "model.pt"):
        absent.read_bytes()
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("has_filename", [False, True])
def test_atomic_names_the_output_if_writing_fails(tmp_path, has_filename):
    with (
        pytest.raises(UsageError, match=r"Cannot write .*model\.pt: No space"),
        atomic(tmp_path / "model.pt") as scratch,
    ):
        raise OSError(errno.ENOSPC, "No space left", f"file:{scratch}" if has_filename else None)
