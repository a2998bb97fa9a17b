// The two matrix products that the heads are made of. Included by target.cpp alone.

// out += sum over r of x[r] * row[r], for R rows of a RowMatrix.
template <int R, bool Half>
void add_rows(const float* const* row, const float* x, int columns, float* __restrict out) {
  Vec factor[R];
  for (int r = 0; r < R; ++r) factor[r] = splat(x[r]);
  for (int run = 0; run < columns; run += 32) {
    for (int i = 0; i < 16; i += W) {
      Vec low = load(out + run + i), high = load(out + run + 16 + i);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        if constexpr (Half) {
          Words pair = (Words)load(row[r] + run / 2 + i);
          low += factor[r] * (Vec)(pair << 16);
          high += factor[r] * (Vec)(pair & 0xffff0000u);
        } else {
          low += factor[r] * load(row[r] + run + i);
          high += factor[r] * load(row[r] + run + 16 + i);
        }
      }
      store(out + run + i, low);
      store(out + run + 16 + i, high);
    }
  }
}

// out[m.columns] += x[begin:end] @ m[begin:end], through a ReLU on x if `rectify`.
//
// A vector times a matrix is bound by reading the matrix. Rows whose factor is zero, about half
// after a ReLU, are never read, and each of the others is read as one contiguous stream.
void add_product(const RowMatrix& m, const float* x, int begin, int end, bool rectify, float* out) {
  constexpr int R = 8;
  const size_t stride = m.half ? m.columns / 2 : m.columns;
  const float* row[R];
  float factor[R];
  int n = 0;
  for (int i = begin; i < end; ++i) {
    row[n] = m.data + i * stride;
    factor[n] = x[i];
    n += rectify ? !(x[i] <= 0) : x[i] != 0;
    if (n < R) continue;
    (m.half ? add_rows<R, true> : add_rows<R, false>)(row, factor, m.columns, out);
    n = 0;
  }
  for (int r = 0; r < n; ++r)
    (m.half ? add_rows<1, true> : add_rows<1, false>)(row + r, factor + r, m.columns, out);
}

enum class Then { kStore, kRectify, kAdd };

// out[count, m.columns] = a @ m + bias, where a[t][k] is a[t * row_step + k * column_step].
// `count` is a multiple of kRowTile. kAdd adds to what `out` holds: the residual connection.
template <Then then>
void dense(const Dense& m, const float* a, int row_step, int column_step, int count, float* out) {
  for (int column = 0; column < m.columns; column += 2 * W) {
    const float* panel = m.data + size_t(column) * m.rows;
    for (int t = 0; t < count; t += kRowTile) {
      Vec sum[kRowTile][2];
      for (auto& row : sum)
        for (int v = 0; v < 2; ++v) row[v] = load(m.bias + column + v * W);
      const float* x = a + t * row_step;
      for (int k = 0; k < m.rows; ++k, x += column_step) {
        Vec left = load(panel + 2 * W * k), right = load(panel + 2 * W * k + W);
#pragma GCC unroll 8
        for (int r = 0; r < kRowTile; ++r) {
          Vec factor = splat(x[r * row_step]);
          sum[r][0] += factor * left;
          sum[r][1] += factor * right;
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRowTile; ++r) {
        for (int v = 0; v < 2; ++v) {
          float* to = out + (t + r) * m.columns + column + v * W;
          if constexpr (then == Then::kStore) store(to, sum[r][v]);
          if constexpr (then == Then::kRectify) store(to, vmax(sum[r][v], Vec{}));
          if constexpr (then == Then::kAdd) store(to, sum[r][v] + load(to));
        }
      }
    }
  }
}
