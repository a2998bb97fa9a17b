"""Crop, resize, color conversion and normalization in one launch, as in kernels/preprocess.h.

The resize is separable: `vertical @ pixels @ horizontal`, with banded filter matrices. The tensor
cores take fp16, which holds a byte exactly. Each float32 operand is split into two fp16 ones, so
the result has float32 accuracy.
"""

import triton
import triton.language as tl


@triton.jit
def _load_float_bits(pointer, mask=None):
    """Load a float32 that is stored among a plan's integers; zero where masked."""
    bits = tl.load(pointer) if mask is None else tl.load(pointer, mask, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _split_fp16(values):
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _load_filter_tile(weight_ptrs, tap, tap_count):
    """Expand a banded filter into a dense tile, given each element's `tap` index."""
    return _split_fp16(_load_float_bits(weight_ptrs + tap, (tap >= 0) & (tap < tap_count)))


@triton.jit
def _resample_plane(
    source_ptr,
    plan_ptr,
    plane,
    y,
    x,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Return one plane's values at output rows `y` and columns `x`."""
    source_ptr += 1 + 3 * plane
    plane_ptr = tl.load(source_ptr).to(tl.pointer_type(tl.uint8))
    row_stride, column_stride = tl.load(source_ptr + 1), tl.load(source_ptr + 2)
    header_ptr = plan_ptr + 12 + 4 * plane
    vertical_ptr, row_taps = plan_ptr + tl.load(header_ptr), tl.load(header_ptr + 1)
    horizontal_ptr, column_taps = plan_ptr + tl.load(header_ptr + 2), tl.load(header_ptr + 3)
    first_rows, first_columns = tl.load(vertical_ptr + y), tl.load(horizontal_ptr + x)
    row_end, column_end = tl.max(first_rows) + row_taps, tl.max(first_columns) + column_taps
    vertical_ptrs = (vertical_ptr + HEIGHT + y * row_taps)[:, None]
    horizontal_ptrs = (horizontal_ptr + WIDTH + x * column_taps)[None, :]

    result = tl.zeros((y.shape[0], x.shape[0]), tl.float32)
    first_row, column_start = tl.min(first_rows), tl.min(first_columns)
    while column_start < column_end:
        column = column_start + tl.arange(0, BLOCK_COLUMNS)
        # Past the end of the filters, the last pixel is read again, with a weight of zero.
        column_offsets = tl.minimum(column, column_end - 1) * column_stride
        filtered = tl.zeros((y.shape[0], BLOCK_COLUMNS), tl.float32)
        row_start = first_row
        while row_start < row_end:
            row = row_start + tl.arange(0, BLOCK_ROWS)
            row_ptrs = plane_ptr + tl.minimum(row, row_end - 1) * row_stride
            pixels = tl.load(row_ptrs[:, None] + column_offsets[None, :])
            # The fp16 number with these bits is 1024 + pixel. This avoids a slow conversion.
            centered = (pixels.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1152.0
            tap = row[None, :] - first_rows[:, None]
            vertical_high, vertical_low = _load_filter_tile(vertical_ptrs, tap, row_taps)
            filtered = tl.dot(vertical_low, centered, filtered)
            filtered = tl.dot(vertical_high, centered, filtered)
            row_start += BLOCK_ROWS
        column_tap = column[:, None] - first_columns[None, :]
        weights_high, weights_low = _load_filter_tile(horizontal_ptrs, column_tap, column_taps)
        filtered_high, filtered_low = _split_fp16(filtered)
        result = tl.dot(filtered_low, weights_high, result)
        result = tl.dot(filtered_high, weights_low, result)
        result = tl.dot(filtered_high, weights_high, result)
        column_start += BLOCK_COLUMNS
    return result + 128.0


@triton.jit
def _normalize_pixel(value, normalization_ptr, channel):
    rounded = tl.floor(tl.minimum(tl.maximum(value, 0.0), 255.0) + 0.5)
    scale_ptr = normalization_ptr + 2 * channel
    return rounded * tl.load(scale_ptr) + tl.load(scale_ptr + 1)


@triton.jit
def preprocess_frames(
    sources_ptr,
    normalization_ptr,
    frames_ptr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Compute BLOCK_M × BLOCK_N pixels of one frame, from uint8 planes of any size and strides.

        sources        [items, 1 + 3 * CHANNELS] i64  a plan's address; then each plane's address,
                                                      row stride and column stride
        normalization  [CHANNELS, 2] f32              a scale and a shift
        frames         [items, CHANNELS, HEIGHT, WIDTH] f16 or f32

    `preprocess.create_plan` makes the plan, whose filters stay inside their planes. Source pixels
    are read in tiles of BLOCK_ROWS × BLOCK_COLUMNS.
    """
    item = tl.program_id(1)
    source_ptr = sources_ptr + item * (1 + 3 * CHANNELS)
    plan_address = tl.load(source_ptr)
    if plan_address == 0:
        return
    plan_ptr = plan_address.to(tl.pointer_type(tl.int32))
    tiles_per_row: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    y = tl.program_id(0) // tiles_per_row * BLOCK_M + tl.arange(0, BLOCK_M)
    x = tl.program_id(0) % tiles_per_row * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (y < HEIGHT)[:, None] & (x < WIDTH)[None, :]
    frames_ptr += item.to(tl.int64) * (CHANNELS * HEIGHT * WIDTH)
    output_ptrs = frames_ptr + y[:, None] * WIDTH + x[None, :]
    y, x = tl.minimum(y, HEIGHT - 1), tl.minimum(x, WIDTH - 1)

    red = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    green, blue = red, red
    for plane in range(CHANNELS):
        values = _resample_plane(
            source_ptr, plan_ptr, plane, y, x, HEIGHT, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS
        )
        if CHANNELS == 3:
            red += values * _load_float_bits(plan_ptr + plane)
            green += values * _load_float_bits(plan_ptr + 4 + plane)
            blue += values * _load_float_bits(plan_ptr + 8 + plane)
        else:
            normalized = _normalize_pixel(values, normalization_ptr, plane)
            tl.store(output_ptrs + plane * HEIGHT * WIDTH, normalized, mask)
    if CHANNELS == 3:
        for channel in tl.static_range(3):
            value = (red, green, blue)[channel] + _load_float_bits(plan_ptr + 4 * channel + 3)
            normalized = _normalize_pixel(value, normalization_ptr, channel)
            tl.store(output_ptrs + channel * HEIGHT * WIDTH, normalized, mask)
