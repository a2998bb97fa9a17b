"""Time each GPU kernel and the whole step against torch and TensorRT, at 1, 8 and 64 streams.

    python bench/gpu_step.py [trn] [step] [ret] [tensorrt]

Both sides run in fp16 from 1280×720 RGB frames. Weights are random. tests/gpu/rehearsal.py runs
this file on a simulated driver.
"""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from gpu_peers import Published, Run, capture_graph, compile_function
from harness import Targets

import edgevid
from edgevid.bundle import Bundle
from edgevid.export.papers import random_network
from edgevid.export.pipeline import export_network
from edgevid.kernels.gpu.heads import create_head_program
from edgevid.models.network import Network
from edgevid.runtime.cuda import plans
from edgevid.runtime.cuda.driver import Device
from edgevid.runtime.cuda.step import run_actions
from edgevid.runtime.engines.base import Work
from edgevid.runtime.engines.cuda import CudaEngine
from edgevid.runtime.engines.torch_cuda import TorchBackbone
from edgevid.video.picture import from_array

DEVICE, STREAMS, FRAME = "cuda", (1, 8, 64), (720, 1280, 3)
ROUNDS, ROUND_US = 7, 20_000


def time_alternately(runners: dict[str, Run], gpu: Device) -> dict[str, float]:
    """Median wall microseconds a call, in turns. The GPU is drained after each run of calls."""

    def time_calls(run: Run, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            run()
        gpu.synchronize()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - started) / calls

    for run in runners.values():
        time_calls(run, 1)  # which may compile
    calls = {name: math.ceil(ROUND_US / time_calls(run, 1)) for name, run in runners.items()}
    rounds = [{n: time_calls(run, calls[n]) for n, run in runners.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in runners}
    for name, microseconds in medians.items():
        print(f"  {name:<48} {microseconds:10.1f} µs", flush=True)
    return medians


def create_engine(network: Network, compile_backbone: bool) -> CudaEngine:
    gpu, spec, weights = Device(), network.spec, network.head.kernel_weights()

    def create_backbone() -> TorchBackbone:
        backbone = TorchBackbone(gpu, network, half=True)
        backbone.batch_sizes = STREAMS
        if compile_backbone:
            backbone.embed = compile_function(backbone.embed, DEVICE)
        return backbone

    def fail_without_kernels() -> None:
        raise SystemExit("The Triton kernels did not load. See: edgevid doctor")

    head = create_head_program(spec.branch.head, spec.frames, spec.classes, weights, half=True)
    return CudaEngine(gpu, spec, create_backbone, head, fail_without_kernels)


def create_step(engine: CudaEngine, frames: np.ndarray) -> Run:
    """Each stream's ring is full, and the device's tables describe its newest frame."""
    count = engine.spec.frames
    batch = [Work(engine.new_state(count), [from_array(f, "rgb")], 0, range(count)) for f in frames]
    for slot in range(count):
        engine.step([work._replace(slot=slot, window=None) for work in batch])
    engine.step(batch)
    return functools.partial(engine.step, batch)


def generate_frames(streams: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (streams, *FRAME), np.uint8)


def time_kernels(network: Network, streams: int, engine: CudaEngine, targets: Targets) -> None:
    kind, frames = network.spec.branch.head.kind, generate_frames(streams)
    print(f"\n{kind} kernels, {streams} stream(s)")
    live_step = create_step(engine, frames)
    stages, peer = engine.steps[streams].stages, Published(network, frames, DEVICE)
    program = create_head_program(
        network.spec.branch.head,
        network.spec.frames,
        network.spec.classes,
        network.head.kernel_weights(),
        half=True,
    )
    names = [stage[0].name for stage in (*program.store.stages, *program.predict.stages)]
    ours = {f"kernel {name}": [action] for name, action in zip(names, stages["head"], strict=True)}
    ours["kernel preprocess"] = stages["preprocess"]
    ours["head: edgevid"] = stages["tables"] + stages["head"]
    ours["preprocess + head: edgevid"] = stages["tables"] + stages["preprocess"] + stages["head"]
    runners = {k: engine.gpu.capture(functools.partial(run_actions, v)) for k, v in ours.items()}

    def create_runners(preprocess: Run, head: Run) -> dict[str, Run]:
        return {
            "preprocess": lambda: preprocess(peer.pixels),
            "head": lambda: head(peer.embeddings),
            "preprocess + head": lambda: (preprocess(peer.pixels), head(peer.embeddings)),
        }

    runners |= {
        f"{k}: eager torch": run for k, run in create_runners(peer.preprocess, peer.head).items()
    }
    fast = create_runners(
        compile_function(peer.preprocess, DEVICE), compile_function(peer.head, DEVICE)
    )
    runners |= {f"{k}: torch.compile, graph": capture_graph(run, DEVICE) for k, run in fast.items()}
    times = time_alternately(runners, engine.gpu)
    del live_step
    if kind == "trn":  # the published method is the TRN's
        for part, target in (("head", 4), ("preprocess + head", 2)):
            speedup = times[f"{part}: torch.compile, graph"] / times[f"{part}: edgevid"]
            targets.at_least(f"{part} speed-up, {streams} stream(s)", speedup, target)


def time_step(network: Network, streams: int, engines: list[CudaEngine], targets: Targets) -> None:
    print(f"\nthe whole step, from host frames to host logits, {streams} stream(s)")
    frames = generate_frames(streams)
    peer = Published(network, frames, DEVICE)
    eager = peer.preprocess, peer.network.embed, peer.head

    def chain(preprocess: Run, embed: Run, head: Run) -> Run:
        return lambda: head(embed(preprocess(peer.pixels)))

    fast = chain(*(compile_function(part, DEVICE) for part in eager))
    runners = {
        "edgevid, torch engine": create_step(engines[0], frames),
        "edgevid, with the peer's compiled backbone": create_step(engines[1], frames),
        "eager torch": peer.from_host(chain(*eager)),
        "torch.compile, graph": peer.from_host(capture_graph(fast, DEVICE)),
    }
    _, ours, _, theirs = time_alternately(runners, engines[0].gpu).values()
    targets.at_least(f"whole step speed-up, {streams} stream(s)", theirs / ours, 1)


def time_tensorrt(network: Network, targets: Targets) -> None:
    """The peer is what a tutorial builds: torch around one engine of the same fp16 graph."""
    trt = plans.import_tensorrt()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = export_network(network, Path(folder, "a.edgevid"), precision="fp16", target="cuda")
        engine = stack.enter_context(edgevid.load(path, "cuda")).engine
        bundle, gpu = stack.enter_context(Bundle(path)), engine.gpu
        stack.enter_context(gpu.current())
        (graph,) = next(v for v in bundle.parts.variants if v.precision == "fp16").graphs
        runtime = trt.Runtime(plans.logger(trt))
        plan = plans.build_plan(trt, bundle, graph, "fp16", STREAMS, gpu.identity)
        plain = runtime.deserialize_cuda_engine(plan)
        for profile, streams in enumerate(STREAMS):
            print(f"\nthe whole step on TensorRT {trt.__version__}, {streams} stream(s)")
            peer = Published(network, frames := generate_frames(streams), DEVICE)
            source = peer.preprocess(peer.pixels).float().contiguous()
            result, context = peer.embeddings.float(), plain.create_execution_context()
            stream = torch.cuda.current_stream().cuda_stream
            context.set_optimization_profile_async(profile, stream)
            context.set_input_shape("frames", tuple(source.shape))
            context.set_tensor_address("frames", source.data_ptr())
            context.set_tensor_address("embeddings", result.data_ptr())

            def run(peer=peer, source=source, result=result, context=context, stream=stream):
                source.copy_(peer.preprocess(peer.pixels))
                if not context.execute_async_v3(stream):
                    raise SystemExit(f"The plain pipeline failed: {plans.last_errors(trt)}")
                peer.head(result.half())

            runners = {f"edgevid, {engine.precision}": create_step(engine, frames)}
            ours, theirs = time_alternately(runners | {"plain": peer.from_host(run)}, gpu).values()
            targets.at_least(f"speed-up over plain TensorRT, {streams} stream(s)", theirs / ours, 1)


def compile_peer(streams: int) -> None:
    """Fill torch.compile's cache. `make gpu-check` runs this while the tests run."""
    for head in ("trn", "ret"):
        network = random_network("resnet18", head, 2.0, 174)
        peer = Published(network, generate_frames(streams), DEVICE)
        frames = compile_function(peer.preprocess, DEVICE)(peer.pixels)
        compile_function(peer.head, DEVICE)(peer.embeddings)
        if head == "trn":
            compile_function(peer.network.embed, DEVICE)(frames)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["trn", "step", "ret", "tensorrt"])
    parser.add_argument("--compile-only", type=int, metavar="STREAMS")
    options = parser.parse_args(arguments)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # each batch size and each model is compiled anew
    if options.compile_only:
        compile_peer(options.compile_only)
        return
    targets = Targets()
    trn, ret = (random_network("resnet18", head, 2.0, 174) for head in ("trn", "ret"))
    engine = create_engine(trn, compile_backbone=False)
    print(f"{engine.gpu.name}, torch {torch.__version__}")
    with engine.gpu.current():
        if "trn" in options.sections:
            for streams in STREAMS:
                time_kernels(trn, streams, engine, targets)
        if "step" in options.sections:
            engines = [engine, create_engine(trn, compile_backbone=True)]
            for streams in STREAMS:
                time_step(trn, streams, engines, targets)
        if "ret" in options.sections:
            encoder = create_engine(ret, compile_backbone=False)
            for streams in STREAMS:
                time_kernels(ret, streams, encoder, targets)
    if "tensorrt" in options.sections:
        if find_spec("tensorrt"):
            time_tensorrt(trn, targets)
        else:
            print("\nskipped: TensorRT is not installed")
    targets.exit()


if __name__ == "__main__":
    main()
