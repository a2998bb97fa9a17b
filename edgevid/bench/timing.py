"""Benchmarks of one stream at its maximum speed, and of many cameras in real time."""

import contextlib
import functools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgevid.bench import frame_generators
from edgevid.bench.cpu_time import get_cpu_seconds
from edgevid.bench.machine import describe_machine
from edgevid.bench.sensors import Probe, nvml_probe, sampling
from edgevid.bench.tegra import jetson_probe, power_mode
from edgevid.errors import UsageError, require_choice, require_range
from edgevid.runtime import Model
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.frame_sampler import FrameSampler
from edgevid.runtime.jetson import find_jetson
from edgevid.runtime.stats import Meter, peak_memory_mb
from edgevid.runtime.threads import usable_cores
from edgevid.runtime.watch import MAX_CAMERAS
from edgevid.video.sources import DECODERS, Source, one_camera

WARM_UP_KEY_FRAMES = 5
MIN_KEY_FRAMES = 20
CAMERA_SECONDS_RANGE = 1, 600  # the camera server keeps that much video in memory


@dataclass(frozen=True)
class Benchmark:
    """None stands for what this machine does not measure."""

    device: str
    engine: str
    backbone_runtime: str  # "edgevid" for its own int8 kernels, and else the engine's name
    precision: str
    machine: str
    gpu: str | None
    board: str | None  # this and the next two, on a Jetson
    jetpack: str | None
    power_mode: str | None
    source: str
    threads: int | None  # None is every core
    key_frames: int
    fps: float  # key frames per second of processing, decoding left out
    source_fps: float | None  # a video's frames per second, decoding included
    realtime: float  # seconds of video per second, everything included
    cores: float  # that following it in real time would keep busy, decoding included
    latency_ms: dict[str, float]  # p50 and p99, from frame in to prediction out
    stages_ms: dict[str, float]  # the mean for a key frame
    memory_mb: float  # this process's peak
    joules_per_prediction: float | None
    power_w: float | None = None  # the mean, of a whole Jetson or of a desktop's GPU alone
    decoder: str | None = None  # None for generated frames
    cameras: int | None = None  # this and the next four, from `benchmark_cameras`
    dropped: int | None = None  # sampled frames that were lost with that many cameras
    cpu_load: float | None = None  # the mean, of all usable cores, from 0 to 1
    max_cameras: int | None = None
    limiting_stage: str | None = None  # "decoding", "inference" or "host"
    decoder_load: float | None = None  # the mean, of the GPU's video decoders, from 0 to 1
    gpu_load: float | None = None  # the mean, from 0 to 1
    temperature_c: float | None = None  # the highest
    device_memory_mb: float | None = None  # the most in use by all programs: unified, or the card's


def benchmark(
    model: Model, source: Source | None = None, seconds: float = 5.0, decoder: str = "auto"
) -> Benchmark:
    """Follow a camera, a recording over and over, or generated frames, after a warm-up."""
    require_range("seconds", seconds, 0, 86400)
    source_meter, is_recording = Meter(), False
    require_choice("The decoder", decoder, DECODERS)
    if source is None and decoder == "nvdec":
        raise UsageError("Generated frames are not decoded. Add --cameras or --source for nvdec.")
    if source is None:
        name, sampled_frames = "generated 1280×720 frames", frame_generators.generate_frames(model)
    else:
        camera = one_camera(source, "a benchmark", decoder=decoder)
        is_recording = camera.is_recording
        sampler = FrameSampler.for_model(model.spec, None, camera.name)
        read = (
            frame_generators.loop_recording if is_recording else frame_generators.read_camera_frames
        )
        name, sampled_frames, source_meter = (
            camera.name,
            read(model, camera, sampler),
            sampler.meter,
        )

    meter = Meter(history=None)
    queue = FeatureQueue(model.spec, model.engine, meter=meter)
    with contextlib.closing(sampled_frames), contextlib.closing(queue), _probe(model) as probe:
        for _ in range(WARM_UP_KEY_FRAMES):
            step_feature_queues([(queue, next(sampled_frames))])
        meter.pop_history()
        meter.key_frames = 0
        queue.state.stage_s.clear()
        with sampling(probe) as sensed:
            cpu_before = get_cpu_seconds()
            started, waiting, points, before = time.perf_counter(), 0.0, 0, source_meter.frames
            while (
                now := time.perf_counter()
            ) - started < seconds or meter.key_frames < MIN_KEY_FRAMES:
                sampled = next(sampled_frames)
                waiting += (taken := time.perf_counter()) - now
                points += sampled.point_count
                step_feature_queues([(queue, sampled)], taken)
            elapsed, frames = now - started, source_meter.frames - before
            cpu_s, video_s = get_cpu_seconds() - cpu_before, points * model.window / model.frames
        stages = ({"decode": waiting} if is_recording else {}) | queue.state.stage_s

    stats = meter.stats()
    sensors: dict[str, Any] = sensed
    joules = sensed["power_w"] * elapsed / stats.key_frames if "power_w" in sensed else None
    return Benchmark(
        **_describe_platform(model),
        source=name,
        key_frames=stats.key_frames,
        fps=stats.fps,
        source_fps=None if source is None else frames / elapsed,
        realtime=video_s / elapsed,
        cores=cpu_s / video_s,
        latency_ms={"p50": stats.latency_ms, "p99": stats.latency_p99_ms},
        stages_ms={stage: 1000 * spent / stats.key_frames for stage, spent in stages.items()},
        memory_mb=stats.memory_mb,
        joules_per_prediction=joules,
        decoder=source_meter.decoder,
        **sensors,
    )


def benchmark_cameras(
    model: Model,
    camera_count: int,
    source: Source | None = None,
    seconds: float = 5.0,
    decoder: str = "auto",
) -> Benchmark:
    """Process `camera_count` simulated cameras for `seconds`, then search for `max_cameras`.

    Each camera replays the video file `source`, or a generated 1080p clip, over loopback.
    """
    from edgevid.bench import camera_server, capacity

    require_range("cameras", camera_count, 1, MAX_CAMERAS)
    require_range("seconds", seconds, *CAMERA_SECONDS_RANGE)
    require_choice("The decoder", decoder, DECODERS)
    with contextlib.ExitStack() as stack:
        if source is None:
            name = camera_server.GENERATED_CLIP_NAME
            clip = Path(stack.enter_context(tempfile.TemporaryDirectory()), "camera.mp4")
            camera_server.write_camera_clip(clip)
        elif (camera := one_camera(source, "a benchmark")).kind == "file":
            name, clip = camera.name, Path(str(camera.url))
        else:
            raise UsageError(
                f"--cameras replays a video file, and {camera.name} is not one. Record a clip."
            )
        server = stack.enter_context(camera_server.start_camera_server(clip))
        probe = stack.enter_context(_probe(model))
        run_trial = functools.partial(capacity.run_trial, model, server, decoder, probe)
        trial = run_trial(camera_count, seconds)
        memory_mb = peak_memory_mb()  # before the search opens more cameras
        max_cameras, limiting_trial = capacity.find_max_cameras(trial, run_trial)

    prediction_count, step_seconds = len(trial.step_seconds), sum(trial.step_seconds)
    realtime = trial.frame_count / server.fps / trial.seconds
    power_w = trial.sensors.get("power_w")
    sensors: dict[str, Any] = trial.sensors
    return Benchmark(
        **_describe_platform(model),
        source=name,
        key_frames=prediction_count,
        fps=prediction_count / step_seconds if prediction_count else 0.0,
        source_fps=trial.frame_count / trial.seconds,
        realtime=realtime,
        cores=trial.cpu_cores / (realtime or 1),
        latency_ms={"p50": 1000 * trial.latency_p50_s, "p99": 1000 * trial.latency_p99_s},
        stages_ms={"inference": 1000 * step_seconds / max(prediction_count, 1)},
        memory_mb=memory_mb,
        joules_per_prediction=power_w and power_w * trial.seconds / max(prediction_count, 1),
        decoder=trial.decoder,
        cameras=camera_count,
        dropped=trial.dropped_count,
        cpu_load=trial.cpu_cores / usable_cores(),
        max_cameras=max_cameras,
        limiting_stage=limiting_trial.limiting_stage,
        **sensors,
    )


def _describe_platform(model: Model) -> dict[str, Any]:
    engine, jetson = model.engine, find_jetson()
    return {
        "device": engine.device,
        "engine": engine.name,
        "backbone_runtime": engine.backbone_runtime,
        "precision": engine.precision,
        "machine": describe_machine(),
        "gpu": engine.gpu.name if engine.gpu else None,
        "board": jetson.board if jetson else None,
        "jetpack": jetson.jetpack if jetson else None,
        "power_mode": power_mode() if jetson else None,
        "threads": model.threads,
    }


def _probe(model: Model) -> contextlib.AbstractContextManager[Probe | None]:
    if find_jetson():
        return jetson_probe()
    return nvml_probe(gpu.bus_id()) if (gpu := model.engine.gpu) else contextlib.nullcontext()
