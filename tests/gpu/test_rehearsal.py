"""The benchmarks' code runs here, so that no GPU's time is spent on its typing errors."""

import sys
import time

import pytest

from tests.gpu.tools import ROOT, run_python


@pytest.mark.slow
def test_the_benchmarks_reach_every_comparison(simulator):
    result = run_python("-m", "tests.gpu.rehearsal")
    assert result.returncode == 0, result.stderr
    for row in (
        "compute_relation_logits",
        "compute_attention",
        "head: torch.compile",
        "eager torch",
        "plain",
    ):
        assert row in result.stdout
    assert result.stdout.count("not measured") == 2 * 4
    assert "µs" not in result.stdout


def test_a_step_past_the_time_limit_is_stopped_and_keeps_its_output(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import gpu_check

    command = [sys.executable, "-S", "-c", "import time; print('so far'); time.sleep(600)"]
    with (tmp_path / "report").open("w+") as report:
        assert not gpu_check.run_check(report, "Slow", command, time.monotonic() + 3)
        report.seek(0)
        assert "so far\n```\n\nStopped at the time limit" in report.read()
