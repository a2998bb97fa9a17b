"""How many 1080p H.264 cameras one GPU processes, against NVDEC's own limit and a tuned peer.

    python bench/gpu_cameras.py [CLIP]

edgevid reads live cameras on loopback, with every packet demuxed at its real time. The peer and
the decoder's limit are throughputs from packets that are already in memory, divided by the frame
rate, which favors them. Both need PyNvVideoCodec.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
import queue
import sys
import tempfile
import threading
import time
import traceback
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import torch
from gpu_peers import PublishedOnNv12, capture_graph, compile_function
from harness import Targets

import edgevid
from edgevid.bench import camera_server, capacity
from edgevid.bench.sensors import nvml_probe
from edgevid.export.papers import random_network
from edgevid.export.pipeline import export_network
from edgevid.models.checkpoint import save_checkpoint
from edgevid.runtime.watch import MAX_CAMERAS

DECODER_THREAD_COUNTS = (14, 28)  # the peer gets the better one
PEER_BATCH_SIZE = 32
SOFTWARE_CAMERA_COUNT = 8
MEASUREMENT_S = 3.0


def read_annex_b_packets(clip):
    with av.open(clip) as container:
        stream = container.streams.video[0]
        converter = av.BitStreamFilterContext("h264_mp4toannexb", stream)
        packets = [bytes(p) for source in container.demux(stream) for p in converter.filter(source)]
        return packets, stream.codec_context.height, stream.codec_context.width


def measure_decoder_fps(packets, thread_count, on_frame=None):
    """Decode `packets` in a loop on each thread. `on_frame(index, frame)` sees every frame."""
    import PyNvVideoCodec as nvc
    from cuda.bindings import driver

    frame_counts, stop = [0] * thread_count, threading.Event()
    start_barrier = threading.Barrier(thread_count + 1, timeout=60)
    context = driver.cuDevicePrimaryCtxRetain(0)[1]

    def decode(thread_index):
        driver.cuCtxSetCurrent(context)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            decoder = nvc.CreateDecoder(
                gpuid=0,
                codec=nvc.cudaVideoCodec.H264,
                cudacontext=int(context),
                cudastream=stream.cuda_stream,
                usedevicememory=True,
            )
            packet = nvc.PacketData()
            for index, data in enumerate(itertools.cycle(packets)):
                packet.bsl_data, packet.bsl = ctypes.cast(data, ctypes.c_void_p).value, len(data)
                for frame in decoder.Decode(packet):
                    if on_frame:
                        on_frame(frame_counts[thread_index], frame)
                    frame_counts[thread_index] += 1
                if index == len(packets):
                    start_barrier.wait()
                if stop.is_set():
                    return

    def decode_or_abort(thread_index):
        try:
            decode(thread_index)
        except Exception:
            start_barrier.abort()
            raise

    threads = [
        threading.Thread(target=decode_or_abort, args=[i], daemon=True) for i in range(thread_count)
    ]
    for thread in threads:
        thread.start()
    start_barrier.wait()
    count_before, start_time = sum(frame_counts), time.perf_counter()
    time.sleep(MEASUREMENT_S / 2)
    fps = (sum(frame_counts) - count_before) / (time.perf_counter() - start_time)
    stop.set()
    for thread in threads:
        thread.join()
    return fps


def create_peer(network, height, width):
    """Return the peer, and the replay of its compiled step for one batch of NV12 frames."""
    frames = np.zeros((PEER_BATCH_SIZE, height * 3 // 2, width), np.uint8)
    peer = PublishedOnNv12(network, frames, "cuda")
    preprocess, embed, head = (
        compile_function(part, "cuda") for part in (peer.preprocess, peer.network.embed, peer.head)
    )
    return peer, capture_graph(lambda: head(embed(preprocess(peer.pixels))), "cuda")


def measure_peer_fps(peer, replay, packets, thread_count, samples_per_frame):
    sampled_frames = queue.Queue(2 * PEER_BATCH_SIZE)

    def on_frame(index, frame):
        if int((index + 1) * samples_per_frame) > int(index * samples_per_frame):
            copy = torch.from_dlpack(frame).clone()  # the decoder reuses its buffer
            torch.cuda.current_stream().synchronize()
            sampled_frames.put(copy)

    def run_inference():
        frames = iter(sampled_frames.get, None)
        while len(batch := [*itertools.islice(frames, PEER_BATCH_SIZE)]) == PEER_BATCH_SIZE:
            torch.stack(batch, out=peer.pixels)
            replay()
            peer.logits.cpu()

    inference = threading.Thread(target=run_inference, daemon=True)
    inference.start()
    fps = measure_decoder_fps(packets, thread_count, on_frame)
    sampled_frames.put(None)
    inference.join()
    return fps


def measure_references(network, clip, fps):
    """Return how many cameras NVDEC alone decodes, and how many the peer processes."""
    packets, height, width = read_annex_b_packets(clip)
    decoder_count = max(measure_decoder_fps(packets, n) for n in DECODER_THREAD_COUNTS) / fps
    print(f"  NVDEC alone: {decoder_count:.0f} cameras", flush=True)
    peer, replay = create_peer(network, height, width)
    samples_per_frame = network.spec.frames / network.spec.window / fps
    peer_fps = max(
        measure_peer_fps(peer, replay, packets, n, samples_per_frame) for n in DECODER_THREAD_COUNTS
    )
    print(f"  peer: {peer_fps / fps:.0f} cameras", flush=True)
    return decoder_count, peer_fps / fps


def load_model(network, directory):
    """Use TensorRT in fp16 where it is installed, and else the torch engine, which is fp32."""
    if find_spec("tensorrt"):
        path = export_network(network, directory / "a.edgevid", precision="fp16", target="cuda")
    else:
        save_checkpoint(network, path := directory / "a.pt")
    return edgevid.load(path, "cuda")


def print_trial(trial):
    print(
        f"  {trial.camera_count} cameras, {trial.decoder}: "
        f"{trial.cpu_cores / trial.camera_count:.2%} of a core each, "
        f"p50 {1000 * trial.latency_p50_s:.1f} ms, p99 {1000 * trial.latency_p99_s:.1f} ms, "
        f"{trial.decoded_fraction:.1%} decoded, {trial.dropped_count} dropped, "
        f"decoding load {trial.decoding_load:.0%}, inference load {trial.inference_load:.0%}",
        flush=True,
    )


def main():
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    network = random_network("resnet18", "trn", 2.0, 174)
    if sys.argv[1:] == ["--compile-only"]:
        create_peer(network, 1080, 1920)
        return
    logging.basicConfig(level=logging.WARNING)
    targets = Targets()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if sys.argv[1:]:
            clip = Path(sys.argv[1])
        else:
            camera_server.write_camera_clip(clip := directory / "camera.mp4")
        server = stack.enter_context(camera_server.start_camera_server(clip))
        try:
            decoder_count, peer_count = measure_references(network, clip, server.fps)
            first_count = min(int(0.92 * decoder_count), MAX_CAMERAS)
        except Exception:  # measure edgevid anyway; the targets then count as missed
            traceback.print_exc()
            decoder_count, peer_count, first_count = float("nan"), float("nan"), 32

        model = stack.enter_context(load_model(network, directory))
        print(f"  edgevid: {model.engine.name}, {model.engine.precision}", flush=True)
        probe = stack.enter_context(nvml_probe(model.engine.gpu.bus_id()))
        trials = {}

        def run_trial(decoder, camera_count, seconds):
            trial = capacity.run_trial(model, server, decoder, probe, camera_count, seconds)
            print_trial(trial)
            trials[decoder, camera_count] = trial
            return trial

        software = run_trial("software", SOFTWARE_CAMERA_COUNT, MEASUREMENT_S)
        run_nvdec_trial = functools.partial(run_trial, "nvdec")
        first = run_nvdec_trial(first_count, MEASUREMENT_S)
        max_cameras, limiting = capacity.find_max_cameras(first, run_nvdec_trial)
    print(f"  max_cameras: {max_cameras}, limited by {limiting.limiting_stage}")
    print(f"  {max_cameras / peer_count:.2f}× the peer's")
    if max_cameras >= 2 * peer_count:
        targets.at_least("max_cameras over the peer's", max_cameras / peer_count, 2)
    else:
        targets.at_least("max_cameras over the decoder's limit", max_cameras / decoder_count, 0.9)
    hardware = trials.get(("nvdec", max_cameras), limiting)
    cpu_ratio = (hardware.cpu_cores / hardware.frame_count) / (
        software.cpu_cores / software.frame_count
    )
    targets.at_most("CPU time per camera over software decoding's", cpu_ratio, 0.2)
    targets.exit()


if __name__ == "__main__":
    main()
