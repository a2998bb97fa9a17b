"""mosquitto on loopback, behind a password, and a subscriber to everything on it."""

import getpass
import json
import secrets
import shutil
import socket
import subprocess
import threading

from tests.live.rig import HOST, USER, Closing, reserve_port, wait_until
from tests.support import missing

PASSWORD = "p@ss/w#rd?Zq9"
MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


class Broker(Closing):
    def __init__(self, folder, settings=""):
        if not MOSQUITTO:
            missing("mosquitto is not installed; see .ci/install-for-delivery")
        self._holder = reserve_port()  # so that the port stays ours while the broker is down
        self.port = self._holder.getsockname()[1]
        self.url = f"mqtt://{USER}:{PASSWORD}@{HOST}:{self.port}/home"
        (logins := folder / "logins").touch(0o600)
        subprocess.run(["mosquitto_passwd", "-b", logins, USER, PASSWORD], check=True)
        self._settings = folder / "mosquitto.conf"
        self._settings.write_text(
            f"user {getpass.getuser()}\npassword_file {logins}\nlog_dest none\n"
            f"listener {self.port} {HOST}\n{settings}"
        )
        self.start()

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self._settings])
        wait_until(self._listens)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._holder.close()

    def _listens(self):
        with socket.socket() as client:
            return client.connect_ex((HOST, self.port)) == 0


class Subscriber(Closing):
    """With a `session`, the broker keeps messages for it while it is away."""

    def __init__(self, broker, session=None):
        from paho.mqtt.client import CallbackAPIVersion, Client

        self.messages, ready = [], threading.Event()
        name = session or secrets.token_hex(8)
        client = self._client = Client(CallbackAPIVersion.VERSION2, name, not session)
        client.username_pw_set(USER, PASSWORD)
        client.on_connect = lambda *_: client.subscribe("#", 1)
        client.on_subscribe = lambda *_: ready.set()
        client.on_message = lambda _, __, m: self.messages.append((m.topic, m.payload.decode()))
        client.connect(HOST, broker.port)
        client.loop_start()
        assert ready.wait(15)

    def events(self):
        """Less the repeats that "at least once" allows."""
        texts = dict.fromkeys(text for topic, text in list(self.messages) if "/event/" in topic)
        return [json.loads(text) for text in texts]

    def says(self, topic, *texts):
        wait_until(lambda: dict(self.messages).get(topic) in texts, 30)

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()
