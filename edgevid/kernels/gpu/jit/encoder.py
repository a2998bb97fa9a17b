"""The ReT head. PADDED_WIDTH is the embedding's WIDTH, padded to a power of two.

slot       [2, 4, PADDED_WIDTH] f32  the frame's embedding, Q, K and V; then its contribution to
                                     the window's mean of each
workspace  [items, FRAMES, ROW_STRIDE] f32  x, Q, K, V and the attention's result, of PADDED_WIDTH
                                            each, then the feed-forward layer's hidden units
"""

import triton
import triton.language as tl

from edgevid.kernels.gpu.jit.ring_buffer import cast_to_float_pointer, compute_matmul_tile


@triton.jit
def _load_with_position(
    slot_ptrs, positions_ptr, column, mask, PADDED_WIDTH: tl.constexpr, CENTERED: tl.constexpr
):
    """Load the frame's projection, plus the position's, minus the window's mean."""
    value = tl.load(slot_ptrs + column, mask, 0.0) + tl.load(positions_ptr + column, mask, 0.0)
    if CENTERED:
        value -= tl.sum(tl.load(slot_ptrs + 4 * PADDED_WIDTH + column, mask, 0.0), 0)[None, :]
    return value


@triton.jit
def compute_attention(
    slots_ptr,
    positions_ptr,
    workspace_ptr,
    FRAMES: tl.constexpr,
    PADDED_FRAMES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    FROM_RING: tl.constexpr,
    CENTERED: tl.constexpr,
    HALF: tl.constexpr,
):
    """Scaled dot-product attention for one head of HEAD_DIM channels. The scores stay in registers.

        positions  [FRAMES, 4, PADDED_WIDTH] f32

    The first layer takes Q, K and V from the ring buffer, and fills in x; later layers read them
    from the workspace.
    """
    item = tl.program_id(1)
    window_ptr = slots_ptr + item * (1 + FRAMES) + 1
    if tl.load(window_ptr) == 0:
        return
    t, channel = tl.arange(0, PADDED_FRAMES), tl.arange(0, PADDED_HEAD_DIM)[None, :]
    column = tl.program_id(0) * HEAD_DIM + channel
    mask = (t < FRAMES)[:, None] & (channel < HEAD_DIM)
    row_ptrs = workspace_ptr + (item * FRAMES + t)[:, None] * ROW_STRIDE + column
    if FROM_RING:
        slot_ptrs = cast_to_float_pointer(tl.load(window_ptr + t, t < FRAMES, 0))[:, None]
        positions_ptr += t[:, None] * 4 * PADDED_WIDTH
        tl.store(
            row_ptrs,
            _load_with_position(slot_ptrs, positions_ptr, column, mask, PADDED_WIDTH, CENTERED),
            mask,
        )
        q = _load_with_position(
            slot_ptrs, positions_ptr, PADDED_WIDTH + column, mask, PADDED_WIDTH, CENTERED
        )
        k = _load_with_position(
            slot_ptrs, positions_ptr, 2 * PADDED_WIDTH + column, mask, PADDED_WIDTH, CENTERED
        )
        v = _load_with_position(
            slot_ptrs, positions_ptr, 3 * PADDED_WIDTH + column, mask, PADDED_WIDTH, CENTERED
        )
    else:
        q = tl.load(row_ptrs + PADDED_WIDTH, mask, 0.0)
        k = tl.load(row_ptrs + 2 * PADDED_WIDTH, mask, 0.0)
        v = tl.load(row_ptrs + 3 * PADDED_WIDTH, mask, 0.0)
    if HALF:
        q, k, v = q.to(tl.float16), k.to(tl.float16), v.to(tl.float16)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * HEAD_DIM**-0.5
    scores = tl.where((t < FRAMES)[None, :], scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    tl.store(row_ptrs + 4 * PADDED_WIDTH, mixed / tl.sum(weights, 1)[:, None], mask)


@triton.jit
def _apply_layer_norm(x, vectors_ptr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    """Layer norm of x plus a bias. `vectors` is the bias, the gain and the shift."""
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    x += tl.load(vectors_ptr + column)
    x = tl.where(column < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x /= tl.sqrt(tl.sum(x * x, 1) / WIDTH + 1e-5)[:, None]
    return x * tl.load(vectors_ptr + PADDED_WIDTH + column) + tl.load(
        vectors_ptr + 2 * PADDED_WIDTH + column
    )


@triton.jit
def _store_with_barrier(pointers, values, row_mask):
    """Store rows that other threads of this program have read, or are about to."""
    tl.debug_barrier()
    tl.store(pointers, values, row_mask[:, None])
    tl.debug_barrier()


@triton.jit
def compute_feed_forward(
    slots_ptr,
    workspace_ptr,
    mix_ptr,
    expand_ptr,
    reduce_ptr,
    qkv_ptr,
    vectors_ptr,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Compute the rest of a layer for BLOCK_M frames, and the next layer's Q, K and V.

        mix      [PADDED_WIDTH, PADDED_WIDTH]
        expand   [PADDED_WIDTH, HIDDEN]
        reduce   [HIDDEN, PADDED_WIDTH]
        qkv      [PADDED_WIDTH, 3 * PADDED_WIDTH]
        vectors  f32  each norm's bias, gain and shift; the bias of `qkv`; that of `expand`

    HIDDEN is a multiple of PADDED_WIDTH. A matmul reads its rows back from the workspace, BLOCK_K
    columns at a time, because a whole operand does not fit in registers.
    """
    item = tl.program_id(1)
    if tl.load(slots_ptr + item * (1 + FRAMES) + 1) == 0:
        return
    t, column = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, PADDED_WIDTH)
    row_mask = t < FRAMES
    row_ptrs = workspace_ptr + (item * FRAMES + t) * ROW_STRIDE
    tile_ptrs = row_ptrs[:, None] + column[None, :]

    x = tl.load(tile_ptrs, row_mask[:, None] & (column < WIDTH)[None, :], 0.0)
    x += compute_matmul_tile(
        row_ptrs + 4 * PADDED_WIDTH, row_mask, mix_ptr + column, WIDTH, PADDED_WIDTH, BLOCK_K
    )
    x = _apply_layer_norm(x, vectors_ptr, WIDTH, PADDED_WIDTH)
    _store_with_barrier(tile_ptrs, x, row_mask)
    for first in range(0, HIDDEN, PADDED_WIDTH):
        expanded = compute_matmul_tile(
            row_ptrs, row_mask, expand_ptr + first + column, WIDTH, HIDDEN, BLOCK_K
        )
        expanded += tl.load(vectors_ptr + 9 * PADDED_WIDTH + first + column)[None, :]
        _store_with_barrier(tile_ptrs + 5 * PADDED_WIDTH + first, expanded, row_mask)
    x += compute_matmul_tile(
        row_ptrs + 5 * PADDED_WIDTH,
        row_mask,
        reduce_ptr + column,
        HIDDEN,
        PADDED_WIDTH,
        BLOCK_K,
        True,
    )
    _store_with_barrier(
        tile_ptrs,
        _apply_layer_norm(x, vectors_ptr + 3 * PADDED_WIDTH, WIDTH, PADDED_WIDTH),
        row_mask,
    )
    if not LAST:
        for first in range(0, 3 * PADDED_WIDTH, PADDED_WIDTH):
            projection = compute_matmul_tile(
                row_ptrs, row_mask, qkv_ptr + first + column, WIDTH, 3 * PADDED_WIDTH, BLOCK_K
            )
            projection += tl.load(vectors_ptr + 6 * PADDED_WIDTH + first + column)[None, :]
            tl.store(tile_ptrs + PADDED_WIDTH + first, projection, row_mask[:, None])


@triton.jit
def compute_logits(
    slots_ptr,
    workspace_ptr,
    weights_ptr,
    bias_ptr,
    logits_ptr,
    FRAMES: tl.constexpr,
    PADDED_FRAMES: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """logits [items, CLASSES] = mean of x over time @ weights [PADDED_WIDTH, CLASSES] + bias."""
    item = tl.program_id(1)
    if tl.load(slots_ptr + item * (1 + FRAMES) + 1) == 0:
        return
    t = tl.arange(0, PADDED_FRAMES)[:, None]
    label = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.load(bias_ptr + label)
    for first in range(0, PADDED_WIDTH, 64):
        column = first + tl.arange(0, 64)
        x = tl.load(
            workspace_ptr + (item * FRAMES + t) * ROW_STRIDE + column[None, :], t < FRAMES, 0.0
        )
        matrix = tl.load(weights_ptr + column[:, None] * CLASSES + label[None, :])
        sums += tl.sum((tl.sum(x, 0) / FRAMES)[:, None] * matrix, 0)
    tl.store(logits_ptr + item * CLASSES + label, sums)
