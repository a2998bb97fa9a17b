"""Long runs, on loopback: does anything grow, lag or fail to come back? Needs Linux.

    python bench/soak.py cameras      8 RTSP cameras for 20 minutes, with faults
    python bench/soak.py latency      a model too slow for its camera, for 10 minutes
    python bench/soak.py reconnects   200 connections cut
    python bench/soak.py pushes       a million frames
    python bench/soak.py cost         the memory of each further camera
    python bench/soak.py box --bundle FILE --video FILE    CPU and memory for 12 such cameras

The model is tiny unless --bundle names one, so that a small leak is a large share of the process.
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Targets
from soak_app import ROOT, App, bare_decoders, probe, rig

import edgevid

TINY = "import sys, pathlib; from tests import support as s; "
TINY += "s.save_and_export(s.small_network(), pathlib.Path(sys.argv[1]))"
FAULTS = ("publisher killed", "stream stalled", "server restarted", "port silent", "dark", "frozen")


def report_growth(targets: Targets, before: tuple, after: tuple) -> None:
    print(f"MB, threads, descriptors: {before[0]:.1f} {before[1:]} → {after[0]:.1f} {after[1:]}")
    targets.at_most("memory growth, %", 100 * (after[0] / before[0] - 1), 5)
    targets.at_most("threads gained", after[1] - before[1], 0)
    targets.at_most("descriptors gained", after[2] - before[2], 0)


def cameras(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    server = stack.enter_context(rig.RtspServer(options.folder))
    relay = stack.enter_context(rig.Relay(server.port))
    publishers = {
        str(i): stack.enter_context(rig.Publisher(server, str(i), codec, fps=10))
        for i, codec in enumerate(["libx264", "libx265"] * 4)
    }
    urls = {name: rig.rtsp_url(relay.port, name) for name in publishers}
    app = stack.enter_context(App(options.bundle, urls, options.folder))

    def inject(fault: str, name: str) -> dict[str, float]:
        """Break something until the app says so, mend it, and return when each picture was back."""
        publisher, back = publishers[name], {}
        if fault == "publisher killed":
            publisher.close()
            app.wait_for("lost", [name])
            publisher.start()
        elif fault == "stream stalled":
            publisher.stall()
            app.wait_for("lost", [name])
            publisher.resume()
        elif fault == "server restarted":
            server.kill()
            app.wait_for("lost", urls)
            server.start()
            for other, publisher in publishers.items():
                publisher.close()
                publisher.start()
                back[other] = time.monotonic()
        elif fault == "port silent":
            relay.mute = True
            app.wait_for("lost", urls)
            time.sleep(4)
            relay.mute = False
            back = dict.fromkeys(urls, time.monotonic())
        else:
            paint, still = publisher.paint, probe.bars(1000) * (fault == "frozen")
            publisher.paint = lambda: still
            app.wait_for(fault, [name])
            publisher.paint = paint
        return back or {name: time.monotonic()}

    started, cold, delays = time.monotonic(), app.settled(), []
    for count, fault in enumerate(itertools.cycle(FAULTS), 1):
        back = inject(fault, str(count % len(urls)))
        delays += [app.first_after(name, when) - when for name, when in back.items()]
        after, elapsed = app.settled(), time.monotonic() - started
        print(
            f"{elapsed:5.0f} s  {fault:<17}{max(delays[-len(back) :]):4.1f} s  {after}", flush=True
        )
        if count <= len(FAULTS):
            before = after  # the baseline: each fault's code has run once
        elif elapsed > 60 * (options.minutes or 20):
            break
    print(f"{count} faults, {len(delays)} recoveries, {app.predictions} predictions")
    print(f"{app.overloads} overloads; {cold[0]:.1f} MB three seconds after the start")
    targets.at_most("seconds from the picture to a prediction, at worst", max(delays), 5)
    report_growth(targets, before, after)


def latency(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    inference, ages = 0.6, []  # key frames are 0.25 s apart
    server = stack.enter_context(rig.RtspServer(options.folder))
    stack.enter_context(rig.Publisher(server, "a"))
    watch = stack.enter_context(probe.probe_model(inference, window=2).watch(server.url("a")))
    for prediction in watch:
        ages.append(probe.now() - probe.made_at(prediction)[-1])
        if prediction.time > 60 * (options.minutes or 10):
            break
    print(*watch.stats().values())
    first, last = np.median(ages[:100]), np.median(ages[-100:])
    print(f"median age: {first:.2f} s over the first 100 predictions, {last:.2f} s over the last")
    targets.at_most("seconds from making a frame to its label, at worst", max(ages), 1 + inference)


def reconnects(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    server = stack.enter_context(rig.RtspServer(options.folder))
    relay = stack.enter_context(rig.Relay(server.port))
    urls = {codec: rig.rtsp_url(relay.port, codec) for codec in ("libx264", "libx265")}
    for codec in urls:
        stack.enter_context(rig.Publisher(server, codec, codec, fps=10))
    app = stack.enter_context(App(options.bundle, urls, options.folder))
    before = app.settled()
    for _ in range(200 // len(urls)):
        losses = app.losses
        relay.cut()
        rig.wait_until(lambda losses=losses: app.losses >= losses + len(urls))
        app.wait_for("ok", urls)
    targets.at_least("reconnects", app.losses, 200)
    report_growth(targets, before, app.settled())


def pushes(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    frames = np.random.default_rng(0).integers(0, 256, (61, 90, 160, 3), np.uint8)
    stream = stack.enter_context(edgevid.load(options.bundle, threads=1)).stream("bgr")
    for index in range(1_000_000):
        stream.push(frames[index % len(frames)].copy(), time=index / 30)
        if index % 1000 == 0:
            stream.stats()
        if index == 100:
            before = rig.resources()
    print(stream.stats())
    report_growth(targets, before, rig.resources())


def cost(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    encode = "-f lavfi -i testsrc2=s=1920x1080:r=5:d=4 -preset veryfast -bf 0 -g 5 -b:v 2M"
    video = options.folder / "1080p.mp4"
    subprocess.run(["ffmpeg", "-v", "error", *encode.split(), video], check=True)
    server = stack.enter_context(rig.RtspServer(options.folder))
    stack.enter_context(rig.Publisher(server, "a", file=video))
    ours, bare = [], []
    for count in (1, 8):
        urls = {str(index): server.url("a") for index in range(count)}
        with App(options.bundle, urls, options.folder) as app:
            ours.append(max(app.settled()[0] for _ in range(4)))
        bare.append(bare_decoders(server.url("a"), count))
    each, decoder = (ours[1] - ours[0]) / 7, (bare[1] - bare[0]) / 7
    print(f"each further 1080p H.264 camera: {each:.1f} MB; PyAV's decoder alone: {decoder:.1f} MB")
    targets.at_most("MB a camera beyond its decoder", each - decoder, 15)


def box(targets: Targets, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    server = stack.enter_context(rig.RtspServer(options.folder))
    stack.enter_context(rig.Publisher(server, "a", file=options.video))
    urls = {str(index): server.url("a") for index in range(12)}
    with App(options.bundle, urls, options.folder) as app:
        app.settled()
        before = time.monotonic(), app.cpu_s(), app.predictions, app.overloads
        time.sleep(60 * (options.minutes or 0.5))
        after = time.monotonic(), app.cpu_s(), app.predictions, app.overloads
        seconds, cpu_s, predictions, overloads = np.subtract(after, before)
        print(f"{cpu_s / seconds:.2f} cores, {app.settled()[0]:.0f} MB")
    print(f"{predictions / seconds / len(urls):.2f} predictions a second for each camera")
    targets.at_most("times that a camera became overloaded", overloads, 0)


if __name__ == "__main__":
    runs = {run.__name__: run for run in (cameras, latency, reconnects, pushes, cost, box)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", choices=runs)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--video", type=Path)
    parser.add_argument("--minutes", type=float)
    options, targets = parser.parse_args(), Targets()
    with contextlib.ExitStack() as stack:
        options.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.bundle is None and options.run != "latency":
            options.bundle = options.folder / "tiny.edgevid"
            subprocess.run([sys.executable, "-c", TINY, options.bundle], cwd=ROOT, check=True)
        runs[options.run](targets, options, stack)
    targets.exit()
