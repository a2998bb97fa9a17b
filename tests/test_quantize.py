"""The steps before ONNX Runtime's quantizer, against the float graph and against plain rounding."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn

import edgevid
from edgevid.export.equalization import equalize_graph
from edgevid.export.gptq import WEIGHT_LIMIT, GptqQuantizer
from edgevid.export.graph_editor import GraphEditor
from edgevid.export.graph_gptq import round_weights
from edgevid.export.onnx_export import export_onnx
from edgevid.export.quantize import OrtQuantizer
from edgevid.runtime.engines.onnxruntime import open_session
from tests.support import assert_close, moving_frames

FRAMES = np.concatenate([moving_frames(4, 64, 64, seed) for seed in range(8)])
FRAMES = np.ascontiguousarray(FRAMES.transpose(0, 3, 1, 2) / 64 - 2, np.float32)
CALIBRATION_FRAMES, VALIDATION_FRAMES = FRAMES[:24], FRAMES[24:]
TIMM_OPTIONS = {"test_vit": {"img_size": 64, "depth": 2}}
NETWORKS = [
    "test_resnet",  # residual paths
    "test_vit",
    # Grouped convolutions, hard swish and gates.
    pytest.param("mobilenetv3_small_050", marks=pytest.mark.slow),
]


def export_graph(module):
    return export_onnx(module.eval(), FRAMES.shape[1:], "frames", "features", role="backbone")


@functools.cache
def create_float_graph(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **TIMM_OPTIONS.get(name, {}))
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
                module.momentum = 1.0
                module.weight.uniform_(0.05, 1.5)  # channels of very different magnitudes
        network.train()(torch.from_numpy(FRAMES))
    return export_graph(network)


def run_graph(model):
    session = open_session(model.SerializeToString(), {}, 1)
    return np.concatenate([session(frame[None]) for frame in VALIDATION_FRAMES])


@pytest.mark.parametrize("name", NETWORKS)
def test_equalization_changes_weights_but_not_outputs(name):
    model = create_float_graph(name)
    graph = GraphEditor(model)
    before = [graph.get_weight(node, 1) for node in graph.list_layers()]
    equalize_graph(graph, CALIBRATION_FRAMES)
    after = [graph.get_weight(node, 1) for node in graph.list_layers()]
    assert not all(map(torch.allclose, before, after))
    assert_close(run_graph(graph.model), run_graph(model), 1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_gptq_weights_are_on_the_grid_and_beat_rounding_to_nearest(name):
    model = create_float_graph(name)
    gptq, nearest = GraphEditor(model), GraphEditor(model)
    round_weights(gptq, CALIBRATION_FRAMES)
    for node, gptq_node in zip(nearest.list_layers(), gptq.list_layers(), strict=True):
        weight = nearest.get_weight(node, 1)
        axes = 0 if node.op_type == "MatMul" else (1, 2, 3)
        scale = weight.abs().amax(axes, keepdim=True) / WEIGHT_LIMIT
        nearest.set_weight(node, 1, (weight / scale).round() * scale)
        quantized = gptq.get_weight(gptq_node, 1) / scale
        assert torch.allclose(quantized, quantized.round(), atol=1e-3)
        assert quantized.abs().max().round() == WEIGHT_LIMIT

    errors = [np.linalg.norm(run_graph(g.model) - run_graph(model)) for g in (gptq, nearest)]
    assert errors[0] < 0.7 * errors[1]


def test_gptq_rejects_inputs_that_overflowed():
    with pytest.raises(edgevid.ModelError, match="fp16 range"):
        GptqQuantizer(torch.full((8, 4), 1e6).half().float())


@pytest.mark.parametrize("name", NETWORKS)
def test_each_candidate_is_more_accurate_than_the_previous_one(name):
    model = create_float_graph(name)
    quantizer, expected = OrtQuantizer(model, CALIBRATION_FRAMES), run_graph(model)
    rough = run_graph(quantizer.rough())
    graphs = [graph for _, graph in quantizer.candidates()]
    int8 = [sum(t.data_type == onnx.TensorProto.INT8 for t in g.graph.initializer) for g in graphs]
    assert int8[0] > int8[1] > 0
    errors = [np.linalg.norm(actual - expected) for actual in (rough, *map(run_graph, graphs))]
    assert errors[0] > errors[1] > errors[2]


def test_quantizer_handles_split_channels_and_broadcast_additions():
    class Gated(nn.Sequential):
        def forward(self, x):
            a, b = self[0](x).chunk(2, dim=1)
            x = self[1](a * b) + self[2](a)  # eight channels plus one
            return self[3](x).mean((2, 3))

    torch.manual_seed(0)
    shapes = (3, 16), (8, 8), (8, 1), (8, 8)
    model = export_graph(Gated(*(nn.Conv2d(*shape, 3) for shape in shapes)))
    _, graph = next(OrtQuantizer(model, CALIBRATION_FRAMES).candidates())
    assert_close(run_graph(graph), run_graph(model), 0.1)


@pytest.mark.parametrize("name", ["test_resnet", pytest.param("resnet10t", marks=pytest.mark.slow)])
def test_onnx_runtime_runs_no_weight_that_could_saturate(name, tmp_path):
    for _, graph in OrtQuantizer(create_float_graph(name), CALIBRATION_FRAMES[:4]).candidates():
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "run.onnx")
        onnxruntime.InferenceSession(graph.SerializeToString(), options)
        run = onnx.load(tmp_path / "run.onnx").graph
        tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in run.initializer}
        weights = [tensors.get(n.input[3]) for n in run.node if n.op_type == "QLinearConv"]
        assert weights
        assert all(w is not None and np.abs(w.astype(int)).max() <= WEIGHT_LIMIT for w in weights)
