"""What both heads do with the ring buffer.

slots  [items, 1 + FRAMES] i64  the address of the slot that receives the item's frame, then of
                                each slot of its window, oldest first; zeros for no window
"""

import triton
import triton.language as tl


@triton.jit
def cast_to_float_pointer(addresses):
    return tl.multiple_of(addresses.to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def compute_matmul_tile(
    row_ptrs,
    row_mask,
    column_ptrs,
    DEPTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    APPLY_RELU: tl.constexpr = False,
):
    """Multiply rows of DEPTH floats by columns of a matrix that is padded to whole BLOCK_K rows.

    Operands have the matrix's type and sums are fp32. Without "ieee", fp32 would mean TF32.
    """
    sums = tl.zeros((row_ptrs.shape[0], column_ptrs.shape[0]), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(row_ptrs[:, None] + k[None, :], row_mask[:, None] & (k < DEPTH)[None, :], 0.0)
        if APPLY_RELU:
            a = tl.maximum(a, 0.0)
        b = tl.load(column_ptrs[None, :] + k[:, None] * ROW_STRIDE)
        sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
    return sums


@triton.jit
def project_embeddings(
    slots_ptr,
    embeddings_ptr,
    weights_ptr,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    APPLY_RELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Write everything that depends on one frame alone into that frame's slot.

        embeddings  [items, WIDTH] f32
        weights     [padded WIDTH, SLOT_SIZE] f16 or f32

    Reading the weights is the bottleneck, so a program shares one read among BLOCK_M items.
    """
    item = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    slot = tl.load(slots_ptr + item * (1 + FRAMES))
    row_mask = slot != 0
    row_ptrs, column_ptrs = embeddings_ptr + item * WIDTH, weights_ptr + column
    projections = compute_matmul_tile(
        row_ptrs, row_mask, column_ptrs, WIDTH, SLOT_SIZE, BLOCK_K, APPLY_RELU
    )
    slot_ptrs = cast_to_float_pointer(slot)[:, None] + column[None, :]
    tl.store(slot_ptrs, projections, row_mask[:, None])
