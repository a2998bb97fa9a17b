"""Run bench/gpu_step.py on the simulated driver, with tiny models, and leave out its figures."""

import os
import re
import sys
import types
from pathlib import Path


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))
    import gpu_step
    import harness
    import pytest
    import torch

    from edgevid.runtime.cuda.driver import Device
    from edgevid.runtime.engines import tensorrt
    from tests.gpu import standins
    from tests.gpu.models import small_references, tiny_network
    from tests.gpu.simulator import Driver

    torch.cuda.is_available()
    driver = Driver().install()
    standins.patch_torch(pytest.MonkeyPatch(), driver)
    standins.skip_tile_tuning(pytest.MonkeyPatch(), driver)
    sys.modules["tensorrt"] = standins.tensorrt_module(driver)
    tensorrt.BATCH_SIZES = 1, 2
    stream = types.SimpleNamespace(cuda_stream=Device().stream)  # never drained, so never run
    torch.cuda.synchronize, torch.cuda.current_stream = lambda: None, lambda: stream

    def without_figures(text="", **_):
        print(re.sub(r" *[\d.]+ µs$", "", text), flush=True)

    harness.Targets.at_least = lambda _, name, value, target: print(f"not measured: {name}")
    vars(gpu_step).update(
        DEVICE="cpu",
        STREAMS=(1, 2),
        FRAME=(8, 8, 3),
        ROUNDS=1,
        ROUND_US=1,
        find_spec=lambda name: True,
        print=without_figures,
        random_network=lambda backbone, head, *_: tiny_network(head, (8, 16)),
    )
    try:
        with small_references():
            gpu_step.main([])
    finally:
        assert not driver.faults, driver.faults


if __name__ == "__main__":
    main()
