"""The pipeline's CPU time, including that of the child processes that decode for it."""

import contextlib
import os
import time
from pathlib import Path

_CHILD_MARKER = b"gstreamer"  # in the name of each child's script


def get_cpu_seconds() -> float:
    """Return a cumulative reading, of which only differences are meaningful."""
    times = os.times()
    seconds = time.process_time() + times.children_user + times.children_system  # of ended ones
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has ended
            fields = stat_path.read_bytes().rpartition(b")")[2].split()
            parent_id, user_ticks, system_ticks = int(fields[1]), int(fields[11]), int(fields[12])
            if (
                parent_id == os.getpid()
                and _CHILD_MARKER in (stat_path.parent / "cmdline").read_bytes()
            ):
                seconds += (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
    return seconds
