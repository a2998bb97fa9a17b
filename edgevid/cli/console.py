"""Results go to standard output; messages and progress go to standard error."""

import contextlib
import errno
import io
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from edgevid import progress
from edgevid.errors import DeliveryError
from edgevid.video.passwords import redact

if TYPE_CHECKING:
    from edgevid import Prediction

_QUIET_S = 10  # between progress lines in a log file


def plain(text: object) -> str:
    """Labels and file names are the user's text: keep them from steering the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    _result(plain(text))


def fail(error: Exception) -> None:
    print(f"edgevid: {plain(error)}", file=sys.stderr)


def emit(record: dict[str, Any]) -> None:
    _result(json.dumps(record, default=lambda array: array.tolist()))


def _result(line: str) -> None:
    try:
        # One write, so that a signal cannot come between a line and its end.
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()
    except OSError as error:
        # Python would fail again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for it
            sys.exit(0)  # the reader has what it wanted, as with `| head`
        raise DeliveryError(
            f"Cannot write the results: {error.strerror}. Make room, or send them elsewhere."
        ) from error


def table(rows: Sequence[tuple[str, object]]) -> None:
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        say(f"{name:<{width}}  {value}")


def record(source: str, prediction: "Prediction") -> dict[str, Any]:
    keys = ("label", "confidence", "scores", "logits", "activity")
    return {"source": redact(source), **{key: getattr(prediction, key) for key in keys}}


def verdict(prediction: "Prediction") -> str:
    """Such as "wave 93%", or "verb: open 81%, noun: door 64%"."""
    from edgevid.bundle.spec import is_background_name

    if not isinstance(prediction.label, dict):
        text = f"{prediction.label} {prediction.confidence:.0%}"
        if prediction.activity < 0.5 and not is_background_name(prediction.label):
            return f"{text} (but probably nothing is happening)"
        return text
    labels = prediction.label.items()
    return ", ".join(f"{name}: {label} {prediction.confidence[name]:.0%}" for name, label in labels)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar redirects it.
        print(f"{plain(record.getMessage())}\n", end="", file=sys.stderr, flush=True)


def _bar(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def _lines(items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown > _QUIET_S:
            shown = time.monotonic()
            print(f"{description}: {done} of {total}", file=sys.stderr, flush=True)
        yield item


class _Redacting:
    """Standard error, for a command line that holds a password, which any message may quote."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text[:0].join(map(redact, text.splitlines(keepends=True))))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _terminate(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)  # unwinds as Ctrl-C does: cameras are closed, scratch files removed


@contextlib.contextmanager
def messages() -> Iterator[None]:
    """Show the library's log and progress, never a password, and end cleanly on SIGTERM."""
    logger, handler = logging.getLogger("edgevid"), _Messages()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    progress.display = _bar if sys.stderr.isatty() else _lines
    try:
        with contextlib.ExitStack() as stack:
            if any(redact(argument) != argument for argument in sys.argv):
                stack.enter_context(
                    contextlib.redirect_stderr(cast(TextIO, _Redacting(sys.stderr)))
                )
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, _terminate)
                stack.callback(signal.signal, signal.SIGTERM, before)
            yield
    finally:
        progress.display = None
        logger.propagate = True
        logger.removeHandler(handler)
