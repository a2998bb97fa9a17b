import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import edgevid
from edgevid.cli import console
from edgevid.cli.options import Decoder, Device, Exact, Json, Threads
from edgevid.errors import require_extra

if TYPE_CHECKING:
    from edgevid.bench import Benchmark

log = logging.getLogger(__name__)


def bench(
    path: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="[default: the bundles in this folder]")
    ] = None,
    device: Device = "auto",
    source: Annotated[
        str | None, Option(help="A video, folder of frames or camera.  [default: generated frames]")
    ] = None,
    seconds: Annotated[float, Option(help="How long to time, after a warm-up.")] = 5.0,
    cameras: Annotated[
        int | None,
        Option(
            metavar="N", help="Run N simulated cameras, then find how many this machine sustains."
        ),
    ] = None,
    decoder: Decoder = "auto",
    exact: Exact = False,
    as_json: Json = False,
    threads: Threads = None,
) -> None:
    """Measure speed, latency, memory and power on this machine."""
    from edgevid.runtime.devices import require_device

    require_device(device)  # before any model is built
    settings = device, threads, exact, source, seconds, decoder, cameras
    if path:
        report(path.name, _measure(path, *settings), as_json)
        return
    with tempfile.TemporaryDirectory() as folder:
        for bundle in sorted(Path().glob("[!.]*.edgevid")) or _paper_bundles(Path(folder)):
            report(bundle.name, measure_apart(bundle, *settings), as_json)


def measure_apart(*arguments: Any) -> "Benchmark":
    """`_measure` in a process of its own, because peak memory never falls."""
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(_measure_aloud, *arguments).result()
        except BrokenExecutor:
            raise edgevid.DeviceError(
                f"The process that timed {arguments[0]} was killed. Check that memory is not short."
            ) from None


def _measure_aloud(*arguments: Any) -> "Benchmark":
    with console.messages():
        return _measure(*arguments)


def _measure(
    path: Path,
    device: str,
    threads: int | None,
    exact: bool,
    source: str | None,
    seconds: float,
    decoder: str = "auto",
    camera_count: int | None = None,
) -> "Benchmark":
    from edgevid.bench import benchmark, benchmark_cameras

    with edgevid.load(path, device, threads, exact) as model:
        if camera_count is None:
            return benchmark(model, source, seconds, decoder)
        return benchmark_cameras(model, camera_count, source, seconds, decoder)


def _paper_bundles(folder: Path) -> list[Path]:
    require_extra("This folder has no bundle (edgevid export makes one), and building a model")
    from edgevid.export.papers import PAPER_MODELS, random_network
    from edgevid.export.pipeline import export_network

    log.info("This folder has no bundle. Timing the papers' models, with random weights.")
    return [
        export_network(random_network(*model), folder / f"{name}.edgevid", precision="fp16")
        for name, model in PAPER_MODELS.items()
    ]


def report(name: str, result: "Benchmark", as_json: bool = False) -> None:
    if as_json:
        console.emit({"model": name, **dataclasses.asdict(result)})
        return
    runtime = result.backbone_runtime.replace("edgevid", "edgevid's kernels")
    runs = f"{name}: {result.precision} on {runtime} ({result.device})"
    if result.device == "cpu":
        runs += f", {result.threads} thread(s)" if result.threads else ", every core"
    stages = ", ".join(f"{stage} {ms:.2f}" for stage, ms in result.stages_ms.items())
    decoded = f"{result.source_fps:.0f} source frames/s, " if result.source_fps else ""
    left_out = "" if result.source_fps else ", and its decoding: time that with --source"
    pool, drawn_by = ("unified", "the board") if result.board else ("GPU", "the GPU")
    rows = {
        "model": runs,
        "machine": result.machine,
        "board": _known(("{}", result.board), ("JetPack {}", result.jetpack)),
        "power mode": result.power_mode,
        "GPU": _known(("{}", result.gpu), ("{:.0%} load", result.gpu_load)),
        "source": result.source,
        "decoder": _known(
            ("{}", result.decoder), ("{:.0%} hardware load", result.decoder_load or None)
        ),
        "cameras": _known(
            ("{}", result.cameras),
            ("{} sampled frames dropped", result.dropped),
            ("{:.0%} CPU load", result.cpu_load),
        ),
        "max cameras": _known(("{}", result.max_cameras), ("limited by {}", result.limiting_stage)),
        "speed": f"{result.fps:.1f} key frames/s, each giving a prediction",
        "video": f"{decoded}{result.realtime:.1f}× real time",
        "CPU": f"{result.cores:.1%} of a core for each such camera{left_out}",
        "latency": "p50 {p50:.1f} ms, p99 {p99:.1f} ms".format(**result.latency_ms),
        "stages": f"{stages} (ms a key frame)",
        "memory": _known(
            ("{:.0f} MB at its peak", result.memory_mb),
            (f"{{:.0f}} MB of {pool} memory in use by all programs", result.device_memory_mb),
        ),
        "power": _known(
            (f"{{:.1f}} W for {drawn_by}", result.power_w),
            ("{:.3g} J a prediction", result.joules_per_prediction),
        ),
        "temperature": _known(("{:.0f} °C at its highest", result.temperature_c)),
    }
    console.table([(label, text) for label, text in rows.items() if text])
    console.say()


def _known(*parts: tuple[str, object]) -> str:
    return ", ".join(form.format(value) for form, value in parts if value is not None)
