"""Describe the machine that a figure was measured on."""

import os
import platform
import re
from pathlib import Path

from edgevid.kernels import instruction_sets


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {instruction_sets()[0]}, {platform.system()}"
