"""A camera's password is in no output, log or exception."""

import logging
import traceback
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import edgevid
from edgevid import Camera
from edgevid.video.passwords import escaped, has_two_hosts, redact
from edgevid.video.sources import read_cameras
from tests.live import rig
from tests.live.probe import probe_model
from tests.live.rig import Follower
from tests.support import run_cli

MARK = "Zq9"  # the end of the rig's password, however it is escaped
passwords = st.text("ab1 @:/?#%&!\\\"'=é\n", max_size=12).map(lambda text: f"x{text}{MARK}")


@given(password=passwords)
def test_any_password_before_the_host_is_hidden(password):
    assert redact(f"rtsp://admin:{password}@10.0.0.2:554/a") == "rtsp://admin:***@10.0.0.2:554/a"


@pytest.mark.parametrize("url", ["admin:{}@camera/a", "rtsp//admin:{}@camera", "rtsp://a:b@{}/c@d"])
def test_a_mistyped_address_in_a_file_is_refused_without_its_password(url, tmp_path):
    (tmp_path / "cameras.toml").write_text(f"[[camera]]\nurl = '{url.format(MARK)}'")
    with pytest.raises(edgevid.UsageError, match=r"rtsp://$|%40") as caught:
        read_cameras(tmp_path / "cameras.toml")
    assert MARK not in str(caught.value)


@given(password=passwords.filter(lambda text: not set("%\n") & set(text)))
@example(password="2024#home")
@example(password="a@77#b")
def test_a_pasted_password_does_not_change_the_host(password):
    if has_two_hosts(url := f"rtsp://admin:{password}@camera:554/a?b=1"):
        assert "@" in password and set("/?") & set(password)
        return
    parts = urlsplit(escaped(url))
    assert (parts.hostname, parts.port, parts.path) == ("camera", 554, "/a")
    assert unquote(parts.password) == password


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("http://a/cgi?user=me&pwd=Zq9&size=2", "http://a/cgi?user=me&pwd=***&size=2"),
        ("http://a/cgi?Password=Zq9", "http://a/cgi?Password=***"),
        ("rtsp://a/user=me_password=Zq9_channel=1", "rtsp://a/user=me_password=***"),
        ("srt://a:9000?passphrase=Zq9", "srt://a:9000?passphrase=***"),
        ("rtsp://me@site:Zq9@a/b", "rtsp://me@site:***@a/b"),
        ("rtsp://:Zq9@[::1]:554/b", "rtsp://:***@[::1]:554/b"),
        ("me:Zq9@10.0.0.2/stream", "me:***@10.0.0.2/stream"),
        ('rtspsrc user-pw="a Zq9" ! fakesink', "rtspsrc user-pw=*** ! fakesink"),
        ("rtsp://[::1]:554/b", None),
        ("rtsp://me@a:554/b", None),
        ("clips/key=1 @ 12:30.mp4", None),
        ("C:/clips/12:30@home.mp4", None),
    ],
)
def test_passwords_in_other_places_are_hidden_and_the_rest_is_as_typed(source, shown):
    assert redact(source) == (shown or source)


def all_text(error):
    """What a logger or an error tracker could show: every message of the chain, hidden or not."""
    text = "".join(traceback.format_exception(error))
    while error:
        text, error = text + repr(error) + str(error), error.__cause__ or error.__context__
    return text


def test_no_exception_holds_it(refusing, mjpeg, tmp_path):
    model = probe_model()
    (broken := tmp_path / "a.toml").write_text(f'[[camera]]\nurl = "{refusing}')
    (latin := tmp_path / "b.toml").write_text(f'[[camera]] # é\nurl = "{refusing}"', "latin-1")
    sources = [
        (refusing, "Connection refused"),
        (mjpeg.url.replace("s3cr", "wrong"), "refused the login"),
        (refusing.replace("rtsp", "rtps"), "The protocol of"),
        (refusing.replace("//", "/"), "does not exist"),
        (refusing.removeprefix("rtsp://"), "does not exist"),
        (broken, "not valid TOML"),
        (latin, "Connection refused"),  # the byte that is not UTF-8 is in a comment
    ]
    attempts = [(lambda s=source: next(model.watch(s)), cause) for source, cause in sources]
    attempts += [
        (lambda: model.predict(refusing), "is not a file"),
        (lambda: Camera(refusing, region=(1, 2)), "The region of"),
    ]
    for attempt, expected_cause in attempts:
        with pytest.raises(edgevid.Error, match=expected_cause) as caught:
            attempt()
        assert MARK not in all_text(caught.value)


def test_no_log_result_or_thread_name_holds_it(refusing, mjpeg, caplog):
    caplog.set_level(logging.DEBUG)
    cameras = [Camera(refusing), Camera(mjpeg.url, name=mjpeg.url)]
    with Follower(probe_model().watch(cameras)) as follower:
        follower.first(lambda p: p.time > 0.2)
    text = f"{[vars(r) for r in caplog.records]} {follower.seen} {follower.watch.stats()} {cameras}"
    assert "is lost" in caplog.text and f"{rig.USER}:***@" in text
    assert MARK not in text


@pytest.mark.parametrize(
    ("arguments", "expected_cause"),
    [
        ("run MODEL URL", "Connection refused"),
        ("predict MODEL URL", "is not a file"),
        ("run URL MODEL", "Cannot read the model"),
        ("info MODEL URL", "unexpected extra argument"),
        ("URL", "No such command"),
    ],
)
def test_no_message_of_the_command_holds_it(bundle, refusing, arguments, expected_cause):
    words = [{"MODEL": bundle, "URL": refusing}.get(word, word) for word in arguments.split()]
    result = run_cli(*words)
    assert result.returncode and ":***@127.0.0.1" in result.stderr
    assert expected_cause in result.stderr
    assert MARK not in result.stdout + result.stderr
