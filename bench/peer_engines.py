"""A torch module on each engine that a careful user would try, on one thread."""

import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from tuned import Engine, open_engine  # also turns the engines' telemetry off

os.environ["NNCF_CI"] = "1"  # and this, NNCF's

import nncf
import openvino
from onnxruntime import quantization

nncf.set_log_level(logging.ERROR)
logging.getLogger().setLevel(logging.ERROR)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[np.ndarray]) -> None:
        self._feeds = ({"x": sample} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def write_engines(module: torch.nn.Module, samples: list[np.ndarray], folder: Path) -> list[Path]:
    """Static shapes, float and int8. The int8 ones are not held to any accuracy."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"ONNX Runtime {kind}.onnx" for kind in ("fp32", "int8", "dynamic int8")]
    plain, static, dynamic = files
    example = (torch.from_numpy(samples[0]),)
    torch.onnx.export(
        module.eval(), example, plain, input_names=["x"], external_data=False, verbose=False
    )
    model = onnx.load(plain)
    del model.graph.value_info[:]  # the dynamic quantizer transposes weights that these describe
    onnx.save(model, plain)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        plain, static, _Reader(samples), activation_type=unsigned, per_channel=True
    )
    quantization.quantize_dynamic(plain, dynamic, op_types_to_quantize=["MatMul", "Gemm"])
    transformer = {"model_type": nncf.ModelType.TRANSFORMER}
    for kind, options in {"float": None, "int8": {}, "transformer int8": transformer}.items():
        model = openvino.Core().read_model(plain)
        if options is not None:
            data = nncf.Dataset(samples)
            model = nncf.quantize(model, data, subset_size=len(samples), **options)
        files.append(folder / f"OpenVINO {kind}.xml")
        openvino.save_model(model, files[-1], compress_to_fp16=False)
    return files


def peer_engines(module: torch.nn.Module, samples: list[np.ndarray]) -> dict[str, Engine]:
    with tempfile.TemporaryDirectory() as folder:
        return {p.stem: open_engine(p) for p in write_engines(module, samples, Path(folder))}
