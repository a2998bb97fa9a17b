"""Flow models and two-stream bundles, through every way of running a model."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import edgevid
from edgevid.analysis import align, explain
from edgevid.bench.timing import benchmark
from edgevid.bundle import Bundle, Output
from edgevid.export import export, streams
from edgevid.models.checkpoint import save_checkpoint
from edgevid.models.classes import with_outputs
from edgevid.runtime.engines.ensemble import mean_logits
from tests.flow.scenes import flow_network, panning
from tests.support import LABELS, assert_close, save_and_export, write_video


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    return save_and_export(flow_network(), tmp_path_factory.mktemp("flow") / "flow")


@pytest.fixture(scope="module")
def both(models, flow):
    output = flow.bundle.with_name("both.edgevid")
    return export(models("trn").checkpoint, output, flow=flow.checkpoint, precision="fp32")


def pushed(model, frames, fps):
    stream = model.stream("rgb")
    return [p for i, frame in enumerate(frames) if (p := stream.push(frame, time=i / fps))]


def test_two_streams_give_the_mean_of_their_probabilities(models, flow, both, clip):
    pair = edgevid.load(both, threads=1)
    alone = [edgevid.load(path, threads=1) for path in (models("trn").checkpoint, flow.checkpoint)]
    frames = panning(20, 10, (1, 0.5))
    for run in (
        lambda model: [model.predict(clip)],
        lambda model: [model.predict(frames, "rgb")],
        lambda model: model.predict_orders(clip, [range(8), range(8)[::-1]]),
        lambda model: pushed(model, frames, 10),
        lambda model: list(model.watch(clip, rate=8)),
    ):
        rgb, moving, mean = (np.array([p.scores for p in run(m)]) for m in (*alone, pair))
        assert np.abs(rgb - moving).max() > 0.05
        np.testing.assert_allclose(mean, (rgb + moving) / 2, atol=1e-4)


@pytest.mark.parametrize("kind", [{}, {"gated": True}, {"activation": "sigmoid"}])
def test_the_mean_is_of_probabilities_for_every_kind_of_output(kind):
    def probabilities(logits):
        powers = np.exp(logits.astype(float))
        if "activation" in kind:
            return powers / (1 + powers)
        return powers / (powers.sum(axis=-1, keepdims=True) + ("gated" in kind))

    logits = np.random.default_rng(0).normal(0, 30, (2, 50, 6)).astype(np.float32)
    mean = mean_logits([Output(name, LABELS, **kind) for name in ("verb", "noun")], logits)
    for part in (np.s_[..., :3], np.s_[..., 3:]):
        expected = probabilities(logits[part]).mean(axis=0)
        np.testing.assert_allclose(probabilities(mean[part]), expected, atol=1e-5)


def test_files_folders_and_pushed_frames_agree(flow, tmp_path):
    """Past 10 s a file's unwanted frames are left undecoded, and a flow model wants them all."""
    import av

    model, video = edgevid.load(flow.bundle, threads=1), tmp_path / "long.mp4"
    write_video(video, panning(132, 12, (0.5, 1), (64, 64)), 12)
    with av.open(video) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    watched, streamed = (
        np.array([p.logits for p in found])
        for found in (model.watch(video), pushed(model, frames, 12))
    )
    assert_close(watched, streamed, 0.02)  # FFmpeg's RGB differs by a level or two
    assert_close(model.predict(video).logits, model.predict(frames, "rgb", fps=12).logits, 0.02)

    (folder := tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames[:20]):
        Image.fromarray(frame).save(folder / f"{index}.png")
    assert_close(model.predict(folder).logits, model.predict(frames[:20], "rgb", fps=25).logits)


def test_the_answer_hardly_depends_on_the_cameras_rate(flow):
    model = edgevid.load(flow.bundle, threads=1)

    def logits(fps, speed):
        return pushed(model, panning(round(2.3 * fps), fps, speed), fps)[-1].logits

    found = np.array([logits(fps, (1, -0.5)) for fps in (10, 15, 30, 60)])
    # Flow that was not scaled by time would make a 15 fps camera see twice the speed.
    assert np.ptp(found, axis=0).max() < 0.15 * np.abs(logits(30, (2, -1)) - found[2]).max()


def test_explain_and_align_look_at_the_rgb_stream(bundle, both, clip):
    assert explain(both, clip, threads=1).as_dict() == explain(bundle, clip, threads=1).as_dict()
    assert align(both, [clip, clip], threads=1) == align(bundle, [clip, clip], threads=1)


def test_bench_times_the_flow_too(both):
    result = benchmark(edgevid.load(both, threads=1), seconds=0)
    assert result.stages_ms.keys() >= {"flow", "backbone"}
    assert (result.engine, result.precision) == ("onnxruntime", "fp32")


def test_opencv_is_imported_for_flow_alone_and_torch_never(bundle, both, clip):
    script = """if True:
        import sys, edgevid
        for path in sys.argv[1:3]:
            list(edgevid.load(path, threads=1).watch(sys.argv[3]))
            print(sorted({"cv2", "torch"} & sys.modules.keys()))
    """
    command = [sys.executable, "-c", script, bundle, both, clip]
    assert subprocess.check_output(command, text=True).split() == ["[]", "['cv2']"]


def test_without_opencv_the_extra_is_named(flow, clip, monkeypatch):
    model = edgevid.load(flow.bundle, threads=1)
    monkeypatch.setitem(sys.modules, "cv2", None)
    for run in (model.predict, model.watch, lambda _: pushed(model, panning(1, 25, (0, 0)), 25)):
        with pytest.raises(edgevid.UsageError, match="flow extra"):
            run(clip)


@pytest.mark.slow
def test_streams_are_matched_by_label_and_not_by_place(models, flow, both, clip, tmp_path):
    reordered = with_outputs(flow_network(), [Output("action", LABELS[::-1])])
    save_checkpoint(reordered, other := tmp_path / "flow.pt")
    path = export(models("trn").checkpoint, tmp_path / "both.edgevid", flow=other, precision="fp32")
    assert_close(*(edgevid.load(p, threads=1).predict(clip).scores for p in (path, both)))


def test_streams_that_do_not_match_are_refused(models, flow, tmp_path):
    rgb, output = models("trn").checkpoint, tmp_path / "both.edgevid"
    save_checkpoint(flow_network(labels=("clap", "point", "nod")), other := tmp_path / "other.pt")
    for first, second, words in [(rgb, other, "'nod'"), (flow.checkpoint, rgb, "flow and rgb")]:
        with pytest.raises(edgevid.UsageError, match=words):
            export(first, output, flow=second)
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.slow
@pytest.mark.parametrize(("failure_count", "expected_counts"), [(0, [2, 2]), (1, [2, 1])])
def test_flow_runs_exactly_only_where_the_pair_exceeds_the_budget(
    models, flow, tmp_path, monkeypatch, failure_count, expected_counts
):
    for index in range(4):
        write_video(tmp_path / f"clips/{index}.mp4", panning(8, 4, (1, index), (64, 64)), 4)

    def with_shortcut(network, output, **_):
        path = write_plain(network, output, precision="fp32")
        with Bundle(path) as bundle:
            parts = streams._copy(path, writer := streams.BundleWriter())
            fast = dataclasses.replace(bundle.exact_variant, target="cpu", reuse=1.0)
            parts = dataclasses.replace(parts, variants=(fast, *parts.variants))
        writer.write(path, streams.Manifest(network.spec, (parts,)))
        return path

    def compare_with_failures(*arguments):
        costs.append(cost := compare(*arguments))
        return dataclasses.replace(cost, agreement=0.5) if len(costs) <= failure_count else cost

    write_plain, compare, costs = streams.export_network, streams.compare, []
    monkeypatch.setattr(streams, "export_network", with_shortcut)
    monkeypatch.setattr(streams, "compare", compare_with_failures)
    options = {"flow": flow.checkpoint, "calibrate": tmp_path / "clips"}
    with Bundle(export(models("trn").checkpoint, tmp_path / "both.edgevid", **options)) as bundle:
        assert [len(parts.variants) for parts in bundle.manifest.branches] == expected_counts
    assert len(costs) == failure_count + 1
