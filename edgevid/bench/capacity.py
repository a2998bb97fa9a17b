"""Run many live cameras through the whole pipeline, and find how many this machine sustains."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edgevid.bench.camera_server import CameraServer
from edgevid.bench.cpu_time import get_cpu_seconds
from edgevid.bench.sensors import Probe, Reading, sampling
from edgevid.bundle import ModelSpec
from edgevid.errors import VideoError
from edgevid.runtime import Model, Watch
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet
from edgevid.runtime.threads import usable_cores
from edgevid.runtime.watch import MAX_CAMERAS
from edgevid.video.sources import Camera

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CapacityPolicy:
    """When a camera count is sustained, and how the search for the largest one proceeds."""

    min_decoded_fraction: float = 0.98  # of the frames that the cameras sent
    max_latency_s: float = 0.3  # the p99 from a packet's arrival to its prediction
    start_timeout_s: float = 30.0  # until every camera has given a prediction
    warm_up_s: float = 1.5  # after that, for the backlog of the start to drain
    search_trial_s: float = 3.0  # the longest measurement for a count other than the requested one
    resolution: float = 0.04  # the search ends when its bounds are this close, or adjacent
    saturated_load: float = 0.7  # a stage below this load is not the limit


POLICY = CapacityPolicy()
_HISTORY_INTERVAL_S = 5.0  # a Meter keeps only its last 1,000 predictions


@dataclass(frozen=True)
class Trial:
    """One measurement with a fixed number of cameras. Loads are fractions from 0 to 1."""

    camera_count: int
    decoder: str  # several are joined with "+"
    seconds: float
    frame_count: int
    decoded_fraction: float
    dropped_count: int  # of sampled frames
    step_seconds: list[float]  # for each prediction
    latency_p50_s: float
    latency_p99_s: float
    cpu_cores: float  # the mean number that this process kept busy
    inference_load: float
    decoding_load: float
    sensors: Reading

    @property
    def is_sustained(self) -> bool:
        return (
            self.decoded_fraction >= POLICY.min_decoded_fraction
            and not self.dropped_count
            and self.latency_p99_s <= POLICY.max_latency_s
        )

    @property
    def peak_load(self) -> float:
        return max(self.inference_load, self.decoding_load, self.cpu_cores / usable_cores())

    @property
    def limiting_stage(self) -> str:
        """Return "decoding" or "inference", or "host" if the trial failed with no saturation."""
        if not self.is_sustained and self.peak_load < POLICY.saturated_load:
            return "host"
        return "inference" if self.inference_load > self.decoding_load else "decoding"


class _FeedRecorder(Outlet):
    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        self.feeds = feeds


def run_trial(
    model: Model,
    server: CameraServer,
    decoder: str,
    probe: Probe | None,
    camera_count: int,
    seconds: float,
) -> Trial:
    # FFmpeg ignores the path. Cameras with one address would share a connection.
    cameras = [
        Camera(
            f"{server.url}/{index}",
            f"camera {index + 1}",
            decoder=decoder,
            timeout=POLICY.start_timeout_s,
        )
        for index in range(camera_count)
    ]
    recorder = _FeedRecorder()
    with (
        _silence_health_log(),
        model.watch(cameras, outlets=[recorder]) as watch,
        _iterate_in_background(watch),
    ):
        meters = [feed.meter for feed in recorder.feeds]
        deadline = time.monotonic() + POLICY.start_timeout_s
        while not all(meter.key_frames for meter in meters) and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(POLICY.warm_up_s)

        def count_frames() -> tuple[int, int]:
            return sum(meter.frames for meter in meters), sum(meter.dropped for meter in meters)

        for meter in meters:
            meter.pop_history()
        with sampling(probe) as sensors:
            cpu_before = get_cpu_seconds()
            counts_before, started = count_frames(), time.monotonic()
            histories = []
            while (remaining_s := started + seconds - time.monotonic()) > 0:
                time.sleep(min(remaining_s, _HISTORY_INTERVAL_S))
                histories += [meter.pop_history() for meter in meters]
            counts, elapsed = count_frames(), time.monotonic() - started
            cpu_cores = (get_cpu_seconds() - cpu_before) / elapsed
        decoders = sorted({str(stats.decoder) for stats in watch.stats().values()})
        if not any(meter.key_frames for meter in meters):
            raise VideoError(
                f"No camera gave a prediction within {POLICY.start_timeout_s:g} s. "
                "Use --decoder software, or another --source."
            )

    frame_count, dropped_count = np.subtract(counts, counts_before).tolist()
    step_seconds = [value for durations, _ in histories for value in durations]
    latencies = [value for _, latency in histories for value in latency]
    latency_p50_s, latency_p99_s = np.percentile(latencies or [elapsed], (50, 99)).tolist()
    inference_cores = sum(step_seconds) / elapsed
    if model.engine.gpu is None:
        inference_cores = min(inference_cores * min(model.engine.cores, camera_count), cpu_cores)
        inference_load = inference_cores / min(model.threads or usable_cores(), usable_cores())
    else:
        inference_load, inference_cores = inference_cores, 0.0
    software_load = (cpu_cores - inference_cores) / usable_cores()
    # A measurement starts and ends in the middle of a frame interval, so allow for that rounding.
    sent_count = camera_count * max(server.fps * elapsed - 1 / camera_count**0.5, 1)
    return Trial(
        camera_count=camera_count,
        decoder="+".join(decoders),
        seconds=elapsed,
        frame_count=frame_count,
        decoded_fraction=frame_count / sent_count,
        dropped_count=dropped_count,
        step_seconds=step_seconds,
        latency_p50_s=latency_p50_s,
        latency_p99_s=latency_p99_s,
        cpu_cores=cpu_cores,
        inference_load=inference_load,
        decoding_load=max(software_load, sensors.get("decoder_load", 0.0)),
        sensors=sensors,
    )


def find_max_cameras(first: Trial, run: Callable[[int, float], Trial]) -> tuple[int, Trial]:
    """Return the largest count that `run(count, seconds)` sustained, and the trial that limits it.

    That trial is the smallest one that failed, or the largest one if none did.
    """
    trial = limiting = first
    sustained_count, failed_count = 0, MAX_CAMERAS + 1
    while True:
        log.info(
            "%d cameras: %.0f%% of frames decoded, %d dropped, p99 latency %.0f ms.",
            trial.camera_count,
            100 * min(trial.decoded_fraction, 1),
            trial.dropped_count,
            1000 * trial.latency_p99_s,
        )
        if trial.is_sustained:
            sustained_count = trial.camera_count
            estimate = sustained_count / max(trial.peak_load, 0.01)
            limiting = trial if limiting.is_sustained else limiting
        else:
            failed_count, limiting = trial.camera_count, trial
            estimate = failed_count * min(trial.decoded_fraction, 1)
        step = max(round(POLICY.resolution * sustained_count), 1)
        if failed_count - sustained_count <= step and (
            failed_count <= MAX_CAMERAS or sustained_count == MAX_CAMERAS
        ):
            return sustained_count, limiting
        count = int(estimate)
        if failed_count > MAX_CAMERAS:
            count = min(max(count, sustained_count + step), MAX_CAMERAS)
        elif not sustained_count + step <= count <= failed_count - step:
            count = (sustained_count + failed_count) // 2
        trial = run(count, min(first.seconds, POLICY.search_trial_s))


@contextlib.contextmanager
def _iterate_in_background(watch: Watch) -> Iterator[None]:
    errors: list[Exception] = []

    def iterate() -> None:
        try:
            for _ in watch:
                pass
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=iterate, name="edgevid bench", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watch.close()
        thread.join()
        if errors:
            raise errors[0]


@contextlib.contextmanager
def _silence_health_log() -> Iterator[None]:
    """The search overloads the cameras on purpose, and a looped clip can look frozen."""

    def is_connection_loss(record: logging.LogRecord) -> bool:
        return getattr(record, "state", None) == "lost"

    health_log = logging.getLogger("edgevid.runtime.health")
    health_log.addFilter(is_connection_loss)
    try:
        yield
    finally:
        health_log.removeFilter(is_connection_loss)
