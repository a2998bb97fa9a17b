"""The temporal relation head. A slot holds one row of HIDDEN projections per (scale, position)."""

import triton
import triton.language as tl

# A projection is split into two fp16 operands, high * 1024 + low. Together they have 22 bits of
# precision and a range of 6.7e7, so the tensor cores give the fp32 result.
_HIGH_SCALE = tl.constexpr(1024.0)


@triton.jit
def compute_relation_logits(
    slots_ptr,
    groups_ptr,
    rows_ptr,
    selection_ptr,
    bias_ptr,
    last_ptr,
    partial_logits_ptr,
    FRAMES: tl.constexpr,
    HIDDEN: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    TUPLES: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
):
    """Compute what BLOCK_UNITS hidden units of one group of tuples add to the logits.

        groups          [groups, 2] i32             the group's scale, and its tuple count
        rows            [groups, 2, ROWS] i32       the frame (-1 for padding), and the row in its
                                                    slot, of each projection that the group reads
        selection       [groups, ROWS, TUPLES] f16  1 where a tuple includes a projection, else 0
        bias            [scales, HIDDEN] f32
        last            [scales, HIDDEN, CLASSES] f32
        partial_logits  [items, programs, CLASSES] f32

    A tuple's pre-activation is a sum of stored projections, so one product with the selection
    matrix gives those of the whole group, with no gather per tuple. They stay in registers.
    """
    program = tl.program_id(0)
    group = program // (HIDDEN // BLOCK_UNITS)
    unit = program % (HIDDEN // BLOCK_UNITS) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)
    item = tl.program_id(1) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
    window_ptrs = slots_ptr + item * (1 + FRAMES) + 1
    tuple_index = tl.arange(0, TUPLES)
    scale = tl.load(groups_ptr + 2 * group)
    tuple_count = tl.load(groups_ptr + 2 * group + 1)

    hidden = tl.zeros((BLOCK_ITEMS * BLOCK_UNITS, TUPLES), tl.float32)
    for first_row in range(0, ROWS, BLOCK_ROWS):
        row = first_row + tl.arange(0, BLOCK_ROWS)
        frame = tl.load(rows_ptr + 2 * group * ROWS + row)
        slot_row = tl.load(rows_ptr + (2 * group + 1) * ROWS + row)
        slot = tl.load(window_ptrs[:, None] + frame[None, :], (frame >= 0)[None, :], 0)
        slot_ptrs = tl.multiple_of(slot.to(tl.pointer_type(tl.float32)), [16, 16])
        row_ptrs = slot_ptrs + (slot_row * HIDDEN)[None, :]
        projections = tl.load(
            row_ptrs[:, None, :] + unit[None, :, None], (slot != 0)[:, None, :], 0.0
        ).reshape(BLOCK_ITEMS * BLOCK_UNITS, BLOCK_ROWS)
        high = (projections * (1 / _HIGH_SCALE)).to(tl.float16)
        low = (projections - high.to(tl.float32) * _HIGH_SCALE).to(tl.float16)
        selection = tl.load(
            selection_ptr + (group * ROWS + row)[:, None] * TUPLES + tuple_index[None, :]
        )
        hidden = tl.dot(low, selection, hidden)
        hidden = tl.dot(high, selection * _HIGH_SCALE, hidden)

    repeated_unit = unit[None, :].broadcast_to(BLOCK_ITEMS, BLOCK_UNITS).reshape(hidden.shape[0])
    hidden += tl.load(bias_ptr + scale * HIDDEN + repeated_unit)[:, None]
    hidden = tl.where((tuple_index < tuple_count)[None, :], tl.maximum(hidden, 0.0), 0.0)
    unit_sums = tl.sum(hidden, 1).reshape(BLOCK_ITEMS, BLOCK_UNITS)

    has_window = tl.load(window_ptrs) != 0
    weight_ptrs = last_ptr + (scale * HIDDEN + unit) * CLASSES
    output_ptrs = partial_logits_ptr + (item * tl.num_programs(0) + program) * CLASSES
    for first_class in range(0, CLASSES, BLOCK_CLASSES):
        label = first_class + tl.arange(0, BLOCK_CLASSES)[None, :]
        weights = tl.load(weight_ptrs[:, None] + label, label < CLASSES, 0.0)
        partial_logits = tl.sum(unit_sums[:, :, None] * weights[None, :, :], 1)
        tl.store(
            output_ptrs[:, None] + label, partial_logits, has_window[:, None] & (label < CLASSES)
        )


@triton.jit
def reduce_partial_logits(
    slots_ptr,
    partial_logits_ptr,
    bias_ptr,
    logits_ptr,
    FRAMES: tl.constexpr,
    PARTS: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
):
    """logits [items, CLASSES] = bias + the sum of partial_logits [items, PARTS, CLASSES].

    The order of the sum is fixed, so results are deterministic, which atomic adds would not be.
    An item with no window gets unspecified logits.
    """
    item = tl.program_id(1)
    label = tl.program_id(0) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    sums = tl.zeros((32, BLOCK_CLASSES), tl.float32)
    for first_part in range(0, PARTS, 32):
        part = first_part + tl.arange(0, 32)[:, None]
        part_ptrs = partial_logits_ptr + (item * PARTS + part) * CLASSES
        sums += tl.load(part_ptrs + label[None, :], part < PARTS, 0.0)
    tl.store(logits_ptr + item * CLASSES + label, tl.sum(sums, 0) + tl.load(bias_ptr + label))
