// Crop, resize, colour conversion and normalisation in one pass. Included by target.cpp alone.
//
// The picture is read once, in bands of W output rows, and nothing of its size is written.
// Filtering down the picture comes first: it treats a row as plain bytes, whatever the pixel
// layout, and leaves little to do across. Colour is converted last, at the output's size.

template <int N>
inline void filter_down(const uint8_t* source, ptrdiff_t stride, const float* weights, int taps,
                        float* out) {
  Vec sum[N] = {};
  for (int j = 0; j < taps; ++j, source += stride) {
    // Rows for the next output. A frame is seldom in the cache, and comes in too many streams.
    for (int at = 0; N > 1 && at < N * W; at += 64) __builtin_prefetch(source + taps * stride + at, 0, 2);
    Vec weight = splat(weights[j]);
#pragma GCC unroll 8
    for (int v = 0; v < N; ++v) sum[v] += weight * load_bytes(source + v * W);
  }
  for (int v = 0; v < N; ++v) store(out + v * W, sum[v]);
}

// out[span] = output row y of the group's bytes. Reads no byte past the span.
void filter_row(const PlaneGroup& group, int y, float* out) {
  const int taps = group.rows.width, span = group.span;
  const float* weights = group.rows.weights + y * taps;
  const ptrdiff_t stride = group.row_stride;
  const uint8_t* source = group.data + group.rows.first[y] * stride;
  int x = 0;
  for (; x + 8 * W <= span; x += 8 * W) filter_down<8>(source + x, stride, weights, taps, out + x);
  for (; x + W <= span; x += W) filter_down<1>(source + x, stride, weights, taps, out + x);
  for (; x < span; ++x) {
    out[x] = 0;
    for (int j = 0; j < taps; ++j) out[x] += weights[j] * source[j * stride + x];
  }
  clear(out + span, round_up(span, W) - span);
}

// band[channel, column, W] from bytes[span, W], in which each lane is one output row.
template <int N>
void filter_across(const PlaneGroup& group, const float* bytes, int padded, float* band) {
  const Taps& taps = group.columns;
  const ptrdiff_t step = group.pixel_stride * W;
  for (int x = 0; x < taps.count; ++x) {
    Vec sum[N] = {};
    ptrdiff_t at = taps.first[x] * step;
    for (int j = 0; j < taps.width; ++j, at += step) {
      Vec weight = splat(taps.weights[x * taps.width + j]);
      for (int c = 0; c < N; ++c) sum[c] += weight * load(bytes + (at + group.offset[c] * W));
    }
    for (int c = 0; c < N; ++c) store(band + (group.channel[c] * padded + x) * W, sum[c]);
  }
}

void convert_colour(const float* matrix, int columns, int padded, float* band) {
  for (int x = 0; x < columns; ++x) {
    Vec in[3];
    for (int c = 0; c < 3; ++c) in[c] = load(band + (c * padded + x) * W);
    for (int c = 0; c < 3; ++c) {
      const float* m = matrix + 4 * c;
      store(band + (c * padded + x) * W, m[0] * in[0] + m[1] * in[1] + m[2] * in[2] + m[3]);
    }
  }
}

// job.out [channels, height, width] = round(clamp(resized picture)) * scale + shift.
// Rounding to whole grey levels is what every training pipeline's 8-bit resize does.
void preprocess(const PreprocessJob& job) {
  const int rows = job.groups[0].rows.count, columns = job.groups[0].columns.count;
  const int pitch = round_up(job.max_span, W), padded = round_up(columns, W);
  float *lines = job.scratch, *bytes = lines + W * pitch, *band = bytes + W * pitch;
  clear(band, job.channels * padded * W);

  for (int y = 0; y < rows; y += W) {
    const int count = smaller(W, rows - y);
    for (int g = 0; g < job.group_count; ++g) {
      const PlaneGroup& group = job.groups[g];
      for (int r = 0; r < W; ++r) filter_row(group, smaller(y + r, rows - 1), lines + r * pitch);
      for (int x = 0; x < group.span; x += W) {
        Vec tile[W];
        for (int r = 0; r < W; ++r) tile[r] = load(lines + r * pitch + x);
        transpose(tile);
        for (int r = 0; r < W; ++r) store(bytes + (x + r) * W, tile[r]);
      }
      constexpr decltype(&filter_across<1>) across[] = {filter_across<1>, filter_across<2>,
                                                       filter_across<3>, filter_across<4>};
      across[group.count - 1](group, bytes, padded, band);
    }
    if (job.colour) convert_colour(job.colour, columns, padded, band);

    for (int c = 0; c < job.channels; ++c) {
      float* out = job.out + size_t(c) * rows * columns;
      const float scale = job.scale[c], shift = job.shift[c];
      for (int x = 0; x < columns; x += W) {
        const int width = smaller(W, columns - x);
        Vec tile[W];
        for (int i = 0; i < W; ++i) {
          Vec level = vmin(vmax(load(band + (c * padded + x + i) * W), Vec{}), splat(255.f));
          tile[i] = round_positive(level) * scale + shift;
        }
        if (job.transposed) {
          for (int i = 0; i < width; ++i) store_first(out + (x + i) * rows + y, tile[i], count);
        } else {
          transpose(tile);
          for (int r = 0; r < count; ++r) store_first(out + (y + r) * columns + x, tile[r], width);
        }
      }
    }
  }
}
