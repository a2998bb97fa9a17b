"""Lay out a head's weights for the Triton kernels, and list its launches.

The kernels do not check their sizes, and a bundle is untrusted, so every shape is checked here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import HeadSpec
from edgevid.kernels.gpu.launch import (
    Launch,
    LaunchSequence,
    divide_up,
    pad_array,
    round_up,
    round_up_to_power_of_two,
)

Weights = Mapping[str, NDArray[Any]]
MAX_ENCODER_WIDTH = 256  # above these two limits, a tile does not fit in registers
MAX_ATTENTION_WIDTH = 64
_BLOCK_UNITS = 64
_BLOCK_CLASSES = 32
_BLOCK_ROWS = 32
_TUPLES_PER_GROUP = 64
_FP32_BLOCK_K = 16  # fp32 matmul operands are held in registers
# The candidates for each tuned launch, with the default first.
PROJECTION_TILES = ((16, 64, 128, 4), (16, 32, 128, 4), (64, 64, 64, 4))  # M, N, K, warps
RELATION_TILES = ((1, 256, 8), (2, 64, 4), (4, 64, 8))  # items, classes, warps


@dataclass(frozen=True)
class HeadProgram:
    """Both sequences read the table "slots", which `jit.ring_buffer` describes."""

    store: LaunchSequence  # "embeddings" [items, width] → the ring buffer
    predict: LaunchSequence  # the ring buffer → "logits" [items, padded_classes]
    slot_size: int  # in float32 elements
    padded_classes: int


def create_head_program(
    spec: HeadSpec, frames: int, classes: int, weights: Weights, half: bool
) -> HeadProgram | None:
    """Return None for a head that has no kernel. `half` stores weight matrices in fp16."""
    if spec.kind in ("trn", "trn-single"):
        return _create_relation_program(spec, frames, classes, weights, half)
    fits = spec.width <= MAX_ENCODER_WIDTH and spec.width // spec.heads <= MAX_ATTENTION_WIDTH
    if spec.kind == "ret" and fits:
        return _create_encoder_program(spec, frames, classes, weights, half)
    return None


def _pad_matrix(array: NDArray[Any], rows: int, columns: int, half: bool) -> NDArray[Any]:
    return pad_array(array, rows, columns, dtype=np.float16 if half else np.float32)


def _require_shapes(weights: Weights, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise ValueError(f"the head's {name} has shape {weights[name].shape}; expected {shape}")


def _create_projection(
    matrix: NDArray[Any], frames: int, apply_relu: bool, half: bool
) -> LaunchSequence:
    """`matrix` [width, slot size] maps an embedding to its slot."""
    width, slot_size = matrix.shape
    max_block_k = min(256 if half else _FP32_BLOCK_K, round_up_to_power_of_two(width))
    padded_width = round_up(width, max_block_k)
    if padded_width * slot_size >= 1 << 31:
        raise ValueError("the head's first layer has over 2^31 weights")
    shape = {"FRAMES": frames, "WIDTH": width, "SLOT_SIZE": slot_size, "APPLY_RELU": apply_relu}
    candidates = tuple(
        Launch(
            "project_embeddings",
            ("slots", "embeddings", "projection"),
            shape | {"BLOCK_M": items, "BLOCK_N": columns, "BLOCK_K": min(depth, max_block_k)},
            slot_size // columns,
            items,
            warp_count,
        )
        for items, columns, depth, warp_count in PROJECTION_TILES
    )
    weights = {"projection": _pad_matrix(matrix, padded_width, slot_size, half)}
    return LaunchSequence((candidates,), weights)


def _get_mean_weights(matrix: NDArray[Any], centered_width: int, frames: int) -> NDArray[Any]:
    """Return the weights of a frame's contribution to the window's mean of `matrix`'s outputs."""
    return pad_array(matrix[:centered_width] / frames, *matrix.shape)


def _group_tuples(
    tuples: list[NDArray[Any]], first_rows: list[int], frames: int, is_centered: bool
) -> dict[str, NDArray[Any]]:
    """Return the tables "groups", "rows" and "selection" of `compute_relation_logits`.

    `tuples[scale]` is [count, size] frame indices. `first_rows[scale]` is the slot row of that
    scale's first position, and `first_rows[-1] + scale` the row of its negated mean.
    """
    groups, group_members = [], []
    for scale, scale_tuples in enumerate(tuples):
        count, size = scale_tuples.shape
        # Each member of a tuple is encoded as slot_row * frames + frame.
        members = (first_rows[scale] + np.arange(size)) * frames + scale_tuples
        if is_centered:
            mean_members = (first_rows[-1] + scale) * frames + np.arange(frames)
            members = np.hstack([members, np.tile(mean_members, (count, 1))])
        for start in range(0, count, _TUPLES_PER_GROUP):
            group_members.append(members[start : start + _TUPLES_PER_GROUP])
            groups.append((scale, len(group_members[-1])))
    distinct_members = [np.unique(members) for members in group_members]
    row_count = round_up(max(map(len, distinct_members)), _BLOCK_ROWS)
    rows = np.full((len(groups), 2, row_count), -1, np.int32)
    selection = np.zeros((len(groups), row_count, _TUPLES_PER_GROUP), np.float16)
    for group, (members, distinct) in enumerate(zip(group_members, distinct_members, strict=True)):
        rows[group, :, : len(distinct)] = distinct % frames, distinct // frames
        selection[group, np.searchsorted(distinct, members), np.arange(len(members))[:, None]] = 1
    return {"groups": np.array(groups, np.int32), "rows": rows, "selection": selection}


def _create_relation_program(
    spec: HeadSpec, frames: int, classes: int, weights: Weights, half: bool
) -> HeadProgram:
    scale_count = len(weights["first_bias"])
    tuples = [weights[f"tuples.{scale}"] for scale in range(scale_count)]
    if not all(t.ndim == 2 and t.size and t.min() >= 0 and t.max() < frames for t in tuples):
        raise ValueError(f"a tuple has a frame index outside the window of {frames} frames")
    first_rows = np.cumsum([0, *(t.shape[1] for t in tuples)]).tolist()
    _require_shapes(
        weights,
        first=(first_rows[-1], spec.width, spec.hidden),
        first_bias=(scale_count, spec.hidden),
        last=(scale_count, spec.hidden, classes),
        last_bias=(classes,),
    )
    hidden, padded_classes = round_up(spec.hidden, _BLOCK_UNITS), round_up(classes, _BLOCK_CLASSES)
    matrix = pad_array(weights["first"].transpose(1, 0, 2), -1, -1, hidden)
    if spec.centred:
        scale_sums = np.add.reduceat(matrix, first_rows[:-1], axis=1)
        mean_weights = _get_mean_weights(scale_sums, spec.centred, frames)
        matrix = np.concatenate([matrix, -mean_weights], axis=1)
    arrays = _group_tuples(tuples, first_rows, frames, spec.centred > 0) | {
        "first_bias": pad_array(weights["first_bias"], -1, hidden),
        "last": pad_array(weights["last"], -1, hidden, padded_classes),
        "last_bias": pad_array(weights["last_bias"], padded_classes),
    }

    part_count = len(arrays["groups"]) * hidden // _BLOCK_UNITS
    shape = {"FRAMES": frames, "CLASSES": padded_classes}
    relation_shape = shape | {
        "HIDDEN": hidden,
        "ROWS": arrays["rows"].shape[2],
        "TUPLES": _TUPLES_PER_GROUP,
        "BLOCK_UNITS": _BLOCK_UNITS,
        "BLOCK_ROWS": _BLOCK_ROWS,
    }
    max_block_classes = round_up_to_power_of_two(padded_classes)
    relation_candidates = tuple(
        Launch(
            "compute_relation_logits",
            ("slots", "groups", "rows", "selection", "first_bias", "last", "partial_logits"),
            relation_shape
            | {"BLOCK_ITEMS": items, "BLOCK_CLASSES": min(max_block_classes, block_classes)},
            part_count,
            items,
            warp_count,
        )
        for items, block_classes, warp_count in RELATION_TILES
    )
    reduction = Launch(
        "reduce_partial_logits",
        ("slots", "partial_logits", "last_bias", "logits"),
        shape | {"PARTS": part_count, "BLOCK_CLASSES": _BLOCK_CLASSES},
        padded_classes // _BLOCK_CLASSES,
    )
    store = _create_projection(matrix.reshape(spec.width, -1), frames, True, half)
    scratch = {"partial_logits": part_count * padded_classes}
    predict = LaunchSequence((relation_candidates, (reduction,)), arrays, scratch)
    return HeadProgram(store, predict, matrix[0].size, padded_classes)


def _create_encoder_program(
    spec: HeadSpec, frames: int, classes: int, weights: Weights, half: bool
) -> HeadProgram:
    width, layers, head_dim = spec.width, spec.layers, spec.width // spec.heads
    norm_names = "mix_bias", "gain1", "shift1", "reduce_bias", "gain2", "shift2"
    _require_shapes(
        weights,
        positions=(frames, width),
        position_qkv=(frames, 3 * width),
        qkv=(layers, width, 3 * width),
        qkv_bias=(layers, 3 * width),
        mix=(layers, width, width),
        expand=(layers, width, spec.hidden),
        expand_bias=(layers, spec.hidden),
        reduce=(layers, spec.hidden, width),
        classifier=(width, classes),
        classifier_bias=(classes,),
        **dict.fromkeys(norm_names, (layers, width)),
    )
    padded_width = round_up_to_power_of_two(width, _BLOCK_UNITS)
    padded_classes = round_up(classes, _BLOCK_CLASSES)
    hidden = round_up(max(spec.hidden, 1), padded_width)
    row_stride = 5 * padded_width + hidden

    def concatenate_padded(*arrays: NDArray[Any]) -> NDArray[Any]:
        """Concatenate [n, k * width] arrays, padding each `width` columns to `padded_width`."""
        joined = np.concatenate(arrays, axis=1)
        blocks = pad_array(joined.reshape(len(joined), -1, width), -1, -1, padded_width)
        return blocks.reshape(len(joined), -1)

    matrix = concatenate_padded(np.eye(width), weights["qkv"][0])
    if spec.centred:
        matrix = np.concatenate([matrix, _get_mean_weights(matrix, spec.centred, frames)], axis=1)
    arrays = {
        "positions": concatenate_padded(weights["positions"], weights["position_qkv"]),
        "classifier": pad_array(weights["classifier"], padded_width, padded_classes),
        "classifier_bias": pad_array(weights["classifier_bias"], padded_classes),
    }
    next_qkv_bias = np.roll(weights["qkv_bias"], -1, axis=0)
    vectors = concatenate_padded(*(weights[name] for name in norm_names), next_qkv_bias)
    vectors = np.concatenate([vectors, pad_array(weights["expand_bias"], -1, hidden)], axis=1)

    shape = {"FRAMES": frames, "PADDED_WIDTH": padded_width, "ROW_STRIDE": row_stride}
    padded_frames = round_up_to_power_of_two(frames)
    padded_head_dim = round_up_to_power_of_two(head_dim)
    attention_shape = shape | {
        "PADDED_FRAMES": padded_frames,
        "HEAD_DIM": head_dim,
        "PADDED_HEAD_DIM": padded_head_dim,
        "HALF": half,
    }
    feed_forward_shape = shape | {
        "WIDTH": width,
        "HIDDEN": hidden,
        "BLOCK_M": 16,
        "BLOCK_K": min(8192 // padded_width, 64) if half else _FP32_BLOCK_K,
    }
    # Enough warps that no registers spill.
    tile_size = padded_frames * padded_head_dim
    attention_warps = 4 if tile_size <= 512 else 8 if tile_size <= 2048 else 16
    launches = []
    for layer in range(layers):
        next_qkv = concatenate_padded(weights["qkv"][(layer + 1) % layers])
        layer_arrays = {
            f"mix.{layer}": _pad_matrix(weights["mix"][layer], padded_width, padded_width, half),
            f"expand.{layer}": _pad_matrix(weights["expand"][layer], padded_width, hidden, half),
            f"reduce.{layer}": _pad_matrix(weights["reduce"][layer], hidden, padded_width, half),
            f"qkv.{layer}": _pad_matrix(next_qkv, padded_width, -1, half),
            f"vectors.{layer}": vectors[layer],
        }
        arrays |= layer_arrays
        source = {"FROM_RING": layer == 0, "CENTERED": layer == 0 and spec.centred > 0}
        launches += [
            Launch(
                "compute_attention",
                ("slots", "positions", "workspace"),
                attention_shape | source,
                spec.heads,
                warp_count=attention_warps,
            ),
            Launch(
                "compute_feed_forward",
                ("slots", "workspace", *layer_arrays),
                feed_forward_shape | {"LAST": layer == layers - 1},
                divide_up(frames, 16),
                warp_count=8,
            ),
        ]
    classifier_shape = {"PADDED_FRAMES": padded_frames, "CLASSES": padded_classes}
    launches.append(
        Launch(
            "compute_logits",
            ("slots", "workspace", "classifier", "classifier_bias", "logits"),
            shape | classifier_shape | {"BLOCK_N": _BLOCK_CLASSES},
            padded_classes // _BLOCK_CLASSES,
        )
    )
    stages = tuple((launch,) for launch in launches)
    predict = LaunchSequence(stages, arrays, {"workspace": frames * row_stride})
    store = _create_projection(matrix, frames, False, half)
    return HeadProgram(store, predict, matrix.shape[1], padded_classes)
