"""The commands, run as a user runs them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import edgevid
from tests.support import (
    LABELS,
    assert_refused,
    json_lines,
    moving_frames,
    run_cli,
    run_cli_in_process,
    write_video,
)

# Runs the command line as a base install would.
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "timm", "onnx", "triton", "cv2", "PIL"]))
from edgevid.cli import main
main()
"""


def run_base(*arguments, **options):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_predict_gives_the_apis_result_for_the_source_as_typed(bundle, clip):
    typed = f"{clip.parent}/./{clip.name}"
    (line,) = json_lines(run_base("predict", bundle, typed, "--json", "--device", "cpu"))
    expected = edgevid.load(bundle, "cpu").predict(clip)
    assert (line["source"], line["label"]) == (typed, expected.label)
    assert line["confidence"] == max(line["scores"])
    np.testing.assert_allclose(line["logits"], expected.logits, atol=1e-5)


def test_predict_reports_a_bad_video_and_goes_on(bundle, clip):
    result = run_base("predict", bundle, "absent.mp4", clip)
    assert result.returncode == 1
    assert "absent.mp4 does not exist" in result.stderr
    assert result.stdout.startswith(f"{clip}: ")


def test_run_predicts_from_the_first_frame_and_twice_gives_the_same_bytes(bundle, clip):
    first, second = (run_base("run", bundle, clip, "--json") for _ in range(2))
    assert first.stdout == second.stdout
    lines = json_lines(first)
    assert [line["time"] for line in lines[:5]] == [0, 0.3, 0.5, 0.8, 1.0]
    assert [line["ready"] for line in lines] == [False] * 7 + [True] * 9
    assert len(json_lines(run_base("run", bundle, clip, "--json", "--rate", 8))) == 32


def test_eval_scores_val_and_matches_folders_by_name(bundle, tmp_path):
    model, right = edgevid.load(bundle, "cpu"), {}
    write_video(tmp_path / "train" / "ignored" / "0.mp4", moving_frames(2), 10)
    for seed, label in enumerate(["wave", "wave", "wave", "clap"]):
        write_video(
            path := tmp_path / "val" / label / f"{seed}.mp4", moving_frames(9, seed=seed), 10
        )
        right.setdefault(label, []).append(model.predict(path).label == label)
    (tmp_path / "val" / "clap" / "broken.mp4").write_text("x")

    (line,) = json_lines(run_base("eval", bundle, tmp_path, "--json", "--device", "cpu"))
    assert (line["clips"], line["skipped"], line["top5"]) == (4, 1, 1)
    assert line["top1"] == np.mean(right["wave"] + right["clap"])
    assert line["per_class"] == {label: np.mean(hits) for label, hits in right.items()}
    assert_refused(run_base("eval", bundle, tmp_path / "train"), "'ignored'", "clap, point, wave")


def test_info_describes_bundles_and_checkpoints_alike(models):
    (of_bundle,) = json_lines(run_base("info", models("ret").bundle, "--json"))
    (of_checkpoint,) = json_lines(run_cli_in_process("info", models("ret").checkpoint, "--json"))
    expected = {"format_version": 1, "backbone": "test_resnet", "head": "ret", "frames": 20}
    expected |= {"window": 2.0, "labels": list(LABELS), "precision": "fp32"}
    for line in (of_bundle, of_checkpoint):
        assert {key: line[key] for key in expected} == expected


def test_bench_tells_key_frames_from_source_frames(bundle, clip):
    options = "--seconds", 0, "--json", "--device", "cpu"
    (line,) = json_lines(run_base("bench", bundle, "--source", clip, *options))
    assert (line["device"], line["engine"], line["precision"]) == ("cpu", "onnxruntime", "fp32")
    assert list(line["stages_ms"]) == ["decode", "preprocess", "backbone", "head"]
    assert 0 < line["latency_ms"]["p50"] <= line["latency_ms"]["p99"]
    assert line["source_fps"] / line["realtime"] == pytest.approx(10, rel=0.1)
    assert line["power_w"] is None

    (found,) = json_lines(
        run_cli("bench", *options, cwd=_folder_with(bundle, clip.parent / "here"))
    )
    assert (found["model"], found["source_fps"]) == (bundle.name, None)


def _folder_with(bundle, folder):
    folder.mkdir()
    (folder / bundle.name).symlink_to(bundle)
    return folder


def test_what_needs_torch_names_the_extra(models, tmp_path):
    checkpoint = models().checkpoint
    for command in (["train", tmp_path], ["export", checkpoint], ["predict", checkpoint, "x.mp4"]):
        assert_refused(run_base(*command, cwd=tmp_path), ".[train]")
    assert_refused(run_base("bench", cwd=tmp_path), "edgevid export")


def test_slips_are_named(bundle, clip):
    assert "Give the bundle or checkpoint first" in run_cli("run", clip, bundle).stderr
    assert "not an address" in run_cli("run", bundle, "--clips", "rtsp://a:b@c/d", clip).stderr
    quiet = run_cli("run", bundle, clip, "--events", "--threshold", "1")
    assert (quiet.stdout, quiet.stderr) == ("", "There were no events.\n")
    assert run_cli("--version").stdout.startswith("edgevid 0.")


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "edgevid", "--help"],
        capture_output=True,
        text=True,
    )
    assert "edgevid demo" in result.stdout
    assert not re.findall(r"\| +(numpy|onnxruntime|av|torch)$", result.stderr, re.MULTILINE)


@pytest.mark.slow
def test_the_demo_runs_with_no_network(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_cli("demo", "--clips", 9, "--backbone", "test_resnet", env=offline, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "untrained backbone" in result.stderr
    moves = re.findall(r"the patch moves (\w+)\n.* event: (\w+)", result.stdout)
    assert sum(label == move for move, label in moves) >= 3
    assert "key frames/s" in result.stdout
    assert "edgevid train my-clips" in result.stdout
    assert [path.name for path in tmp_path.iterdir() if path.name != "hub"] == []
