"""The process that `soak.py` measures: `edgevid run` on a file of cameras, seen from outside."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.live import probe, rig  # noqa: E402

__all__ = ["ROOT", "App", "bare_decoders", "probe", "rig"]

BARE = """
import sys, threading, av
def decode(url):
    with av.open(url, options={"rtsp_transport": "tcp", "probesize": "32"}) as container:
        container.streams.video[0].thread_count = 1
        for packet in container.demux(video=0):
            packet.decode()
url = input()
for _ in range(int(sys.argv[1])):
    threading.Thread(target=decode, args=[url], daemon=True).start()
sys.stdin.read()
"""


class App(rig.Closing):
    def __init__(self, bundle: Path, urls: Mapping[str, str], folder: Path) -> None:
        tables = (f'[[camera]]\nname = "{name}"\nurl = "{url}"\n' for name, url in urls.items())
        (cameras := folder / "cameras.toml").write_text("".join(tables))
        command = [sys.executable, "-m", "edgevid", "run", bundle, cameras, "--json", "--threads=1"]
        self._process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self._states = dict.fromkeys(urls, "")
        self._times: dict[str, list[float]] = {name: [] for name in urls}
        self.predictions = self.losses = self.overloads = 0
        self._thread = threading.Thread(target=self._read)
        self._thread.start()

    def wait_for(self, state: str, names: Iterable[str]) -> None:
        allowed = {state, "overloaded"} if state == "ok" else {state}  # on a busy machine
        try:
            rig.wait_until(lambda: all(self._states[name] in allowed for name in names), 40)
        except AssertionError:
            sys.exit(f"MISSED {list(names)} did not become {state}: {self._states}")

    def first_after(self, name: str, when: float) -> float:
        """The time of the camera's first prediction after `when`."""
        return rig.wait_until(lambda: next((t for t in self._times[name] if t > when), None), 40)

    def settled(self) -> tuple[float, int, int]:
        """Resident MB, threads and descriptors, after three seconds with every camera ok."""
        self.wait_for("ok", self._states)
        time.sleep(3)
        self.wait_for("ok", self._states)
        return rig.resources(self._process.pid)

    def cpu_s(self) -> float:
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def close(self) -> None:
        self._process.terminate()
        self._thread.join()
        self._process.wait()

    def _read(self) -> None:
        for line in self._process.stdout:
            if line.startswith("{"):
                self._times[json.loads(line)["source"]].append(time.monotonic())
                self.predictions += 1
            elif change := re.match(r"(\w+) is (\w+)", line):
                self._states[change[1]] = change[2]
                self.losses += change[2] == "lost"
                self.overloads += change[2] == "overloaded"
            else:
                print(line, end="")


def bare_decoders(url: str, count: int) -> float:
    """The resident MB of a process that only decodes `count` connections, and keeps no frame."""
    with subprocess.Popen([sys.executable, "-c", BARE, str(count)], stdin=subprocess.PIPE) as child:
        child.stdin.write(f"{url}\n".encode())
        child.stdin.flush()
        time.sleep(12)
        megabytes = rig.resources(child.pid)[0]
        child.kill()
    return megabytes
