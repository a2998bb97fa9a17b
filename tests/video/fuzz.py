"""Try each damaged file named on the command line, under a cap on memory and on time.

One line of JSON a file and a way of reading it: its logits, or its error. Anything else is a crash.
"""

import json
import logging.handlers
import resource
import signal
import sys

import edgevid

MEMORY_MB, SECONDS = 1000, 20
log = logging.handlers.BufferingHandler(100)
logging.getLogger("edgevid.video").addHandler(log)


def attempt(path, way, read):
    signal.alarm(SECONDS)
    log.flush()
    try:
        outcome = {"logits": read().logits.tolist(), "warned": bool(log.buffer)}
    except edgevid.Error as error:
        outcome = {"error": str(error)}
    print(json.dumps({"path": path, "way": way, **outcome}), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MB << 20, MEMORY_MB << 20))
    bundle, clip, *paths = sys.argv[1:]
    one, several = (edgevid.load(bundle, "cpu", threads) for threads in (1, 2))
    for path in paths:
        if path.endswith(".edgevid"):
            attempt(path, "load", lambda path=path: edgevid.load(path, "cpu", 1).predict(clip))
        else:
            attempt(path, "predict", lambda path=path: one.predict(path))
            attempt(path, "threads", lambda path=path: several.predict(path))
            attempt(path, "watch", lambda path=path: list(one.watch(path))[-1])
    print(json.dumps({"peak_mb": one.stream("rgb").stats().memory_mb}))
