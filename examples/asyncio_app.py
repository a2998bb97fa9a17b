"""Follow cameras from an asyncio app, without blocking its loop.

python examples/asyncio_app.py ckpt.edgevid cameras.toml
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import AsyncIterator

import edgevid


async def predictions(watch: edgevid.Watch) -> AsyncIterator[edgevid.Prediction]:
    """Each is computed when it is asked for, so a busy app gets a fresh one and no backlog."""
    while prediction := await asyncio.to_thread(next, watch, None):
        yield prediction


async def report(watch: edgevid.Watch) -> None:
    while True:
        await asyncio.sleep(60)
        for name, stats in watch.stats().items():
            logging.info("%s: %s, %d dropped", name, stats.state, stats.dropped)


async def main(path: str, *sources: str) -> None:
    model = await asyncio.to_thread(edgevid.load, path)
    try:
        watch = model.watch(sources)
        reporter = asyncio.create_task(report(watch))
        async for prediction in predictions(watch):
            if prediction.ready:
                print(f"{prediction.time:.2f} {prediction.label} {prediction.source}", flush=True)
        reporter.cancel()
    finally:
        # This also ends the `next` that a cancelled task leaves waiting in its thread.
        await asyncio.to_thread(model.close)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
