"""Watch power, load, heat and memory while a benchmark runs."""

import contextlib
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

Reading = dict[str, float]  # any of the keys of _SUMMARIES; loads are from 0 to 1
Probe = Callable[[], Reading]
INTERVAL_S = 0.1
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "power_w": statistics.fmean,
    "gpu_load": statistics.fmean,
    "decoder_load": statistics.fmean,
    "temperature_c": max,
    "device_memory_mb": max,
}


@contextlib.contextmanager
def sampling(probe: Probe | None) -> Iterator[Reading]:
    """Gives a dict that holds, once the block has ended, a summary of what was read during it."""
    summary: Reading = {}
    if probe is None:
        yield summary
        return
    samples: defaultdict[str, list[float]] = defaultdict(list)
    done = threading.Event()

    def sample() -> None:
        ended = False
        while not ended:
            ended = done.wait(INTERVAL_S)
            for name, value in probe().items():
                samples[name].append(value)

    thread = threading.Thread(target=sample, name="edgevid sensors", daemon=True)
    thread.start()
    try:
        yield summary
    finally:
        done.set()
        thread.join()
    summary |= {name: _SUMMARIES[name](values) for name, values in samples.items()}


@contextlib.contextmanager
def nvml_probe(bus_id: str) -> Iterator[Probe | None]:
    """For a desktop GPU. By its address on the bus, because NVML and CUDA number GPUs apart."""
    try:
        import pynvml as nvml
    except ImportError:
        yield None
        return
    questions: dict[str, Callable[[Any], float]] = {
        "power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "gpu_load": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "decoder_load": lambda gpu: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0] / 100,
        "temperature_c": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "device_memory_mb": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e6,
    }

    def probe() -> Reading:
        reading = {}
        for name, ask in questions.items():
            with contextlib.suppress(nvml.NVMLError):  # each card lacks some
                reading[name] = ask(gpu)
        return reading

    with contextlib.ExitStack() as stack:
        gpu = None
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            stack.callback(nvml.nvmlShutdown)
            gpu = nvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        yield None if gpu is None else probe
