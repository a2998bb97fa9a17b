"""What a run leaves on the disk until it ends: its state, and its decoded frames."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from edgevid.errors import ModelError, UsageError
from edgevid.files import atomic, cache_dir, digest
from edgevid.models.safe_load import read_torch_file

FORMAT = "edgevid run"


class Saved:
    """`key` stands for the data and the options, so that only the same run goes on from it."""

    def __init__(self, output: Path, key: str) -> None:
        self.path = output.with_name(f"{output.name}.resume")
        self.written_at = time.monotonic()
        self._key = key
        self._all_frames = cache_dir() / "frames" / digest(output.resolve())
        self.frames = self._all_frames / key

    def read(self, force: bool) -> dict[str, Any] | None:
        """None if there is nothing to go on from. `force` gives up another run's state."""
        if not self.path.exists():
            return None
        state, cause = None, "is damaged, or is not edgevid's"
        with contextlib.suppress(ModelError):
            state = read_torch_file(self.path)
        if isinstance(state, dict) and state.get("format") == FORMAT:
            if state["key"] == self._key:
                return state
            cause = "holds an unfinished run with other data or options"
        if force:
            return None
        raise UsageError(
            f"{self.path} {cause}. Repeat that run's command to finish it, choose another name "
            "with -o, or start afresh with --force."
        )

    def require_writable(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise UsageError(f"Cannot write in {self.path.parent}: {error.strerror}.") from error

    def write(self, state: dict[str, Any]) -> None:
        with atomic(self.path) as scratch, scratch.open("wb") as file:
            try:
                torch.save({**state, "format": FORMAT, "key": self._key}, file)
            except RuntimeError as error:  # how torch reports a full disk
                raise OSError("the disk may be full") from error
        self.written_at = time.monotonic()

    def remove_frames(self) -> None:
        shutil.rmtree(self._all_frames, ignore_errors=True)
