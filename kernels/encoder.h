// The ReT head: a transformer encoder over the ring. Included by target.cpp alone.

// A frame's own term of the first layer's Q, K and V.
//
//   embedding  [width]
//   slot       [padded width + 2 * padded(3 * width)]  the embedding, its Q, K and V, and the part
//                                                      of those that the centred channels give
void encoder_project(const Encoder& head, const float* embedding, float* slot) {
  const int D = round_up(head.width, kRowAlign), Q = head.frame_qkv.columns;
  clear(slot, D + Q);
  copy(slot, embedding, head.width);
  add_product(head.frame_qkv, embedding, 0, head.centred, false, slot + D);
  copy(slot + D + Q, slot + D, Q);
  add_product(head.frame_qkv, embedding, head.centred, head.width, false, slot + D);
}

// out[i] = sum over j of broadcast a[i * a_i + j * a_j] times vector b[j * b_step], for i < count.
// Several sums run at once, to hide the latency of a multiply-add.
inline void combine(const float* a, int a_i, int a_j, const float* b, int b_step, int count,
                    int terms, float* out, int out_step) {
  auto run = [&](auto n, int i) {
    Vec sum[n.value] = {};
    for (int j = 0; j < terms; ++j) {
      Vec v = load(b + j * b_step);
#pragma GCC unroll 8
      for (int r = 0; r < n.value; ++r) sum[r] += splat(a[(i + r) * a_i + j * a_j]) * v;
    }
    for (int r = 0; r < n.value; ++r) store(out + (i + r) * out_step, sum[r]);
  };
  int i = 0;
  for (; i + 8 <= count; i += 8) run(std::integral_constant<int, 8>{}, i);
  for (; i + 4 <= count; i += 4) run(std::integral_constant<int, 4>{}, i);
  for (; i < count; ++i) run(std::integral_constant<int, 1>{}, i);
}

// Scaled dot-product attention for all heads, with one query in each lane.
//
//   qkv      [frames, Q]  a row is the frame's queries, keys and values
//   mixed    [width, P]   the result, transposed; P is `frames` padded
//   strip    [frames, W]  the weights of W queries for one head: the score matrix never exists
void attend(const Encoder& head, const float* qkv, int Q, int P, float* mixed, float* strip) {
  const int T = head.frames, D = head.width, size = D / head.heads;
  const float scale = 1 / __builtin_sqrtf(float(size));
  for (int t = 0; t < P; t += W) {
    for (int d = 0; d < D; d += W) {
      Vec tile[W];
      for (int r = 0; r < W; ++r) tile[r] = t + r < T ? load(qkv + (t + r) * Q + d) * scale : Vec{};
      transpose(tile);
      for (int r = 0; r < W; ++r) store(mixed + (d + r) * P + t, tile[r]);
    }
    if (t >= T) continue;
    for (int d = 0; d < D; d += size) {
      float* queries = mixed + d * P + t;
      combine(qkv + D + d, Q, 1, queries, P, T, size, strip, W);
      Vec top = load(strip), total{};
      for (int j = 1; j < T; ++j) top = vmax(top, load(strip + j * W));
      for (int j = 0; j < T; ++j) {
        Vec weight = exp_negative(load(strip + j * W) - top);
        total += weight;
        store(strip + j * W, weight);
      }
      Vec inverse = 1.f / total;
      for (int j = 0; j < T; ++j) store(strip + j * W, load(strip + j * W) * inverse);
      combine(qkv + 2 * D + d, 1, Q, strip, W, size, T, queries, P);
    }
  }
}

// Layer norm of each row, in place. Padding holds zeros before and after, as `gain` and `shift` do.
void normalise(float* x, int count, int width, const float* gain, const float* shift) {
  const int D = round_up(width, kRowAlign), whole = width / W * W;
  for (int t = 0; t < count; ++t, x += D) {
    Vec sum{}, squares{};
    for (int d = 0; d < D; d += W) sum += load(x + d);
    const float mean = sum_lanes(sum) / width;
    for (int d = 0; d < whole; d += W) squares += (load(x + d) - mean) * (load(x + d) - mean);
    float spread = sum_lanes(squares);
    for (int d = whole; d < width; ++d) spread += (x[d] - mean) * (x[d] - mean);
    const float inverse = 1 / __builtin_sqrtf(spread / width + 1e-5f);
    for (int d = 0; d < D; d += W)
      store(x + d, (load(x + d) - mean) * inverse * load(gain + d) + load(shift + d));
  }
}

// The logits of one window.
//
//   window   [frames]  each frame's slot, oldest first
//   scratch  R * (D + Q + feed-forward) + D * P + frames * W + D + Q floats, all sizes padded
//   out      [classes], padded
void encoder_predict(const Encoder& head, const float* const* window, float* scratch, float* out) {
  const int T = head.frames, R = round_up(T, kRowTile), P = round_up(R, W);
  const int D = round_up(head.width, kRowAlign), Q = head.frame_qkv.columns;
  const int F = head.layers[0].expand.columns;
  float *x = scratch, *qkv = x + R * D, *wide = qkv + R * Q, *mixed = wide + R * F;
  float *strip = mixed + D * P, *mean = strip + T * W, *mean_qkv = mean + D;

  clear(mean, D + Q);
  if (head.centred) {
    for (int t = 0; t < T; ++t) {
      for (int d = 0; d < head.centred; ++d) mean[d] += window[t][d] * (1.f / T);
      for (int q = 0; q < Q; q += W)
        store(mean_qkv + q, load(mean_qkv + q) + load(window[t] + D + Q + q) * (1.f / T));
    }
  }
  auto place = [](float* to, const float* frame, const float* position, const float* less, int n) {
    for (int i = 0; i < n; i += W) store(to + i, load(frame + i) + load(position + i) - load(less + i));
  };
  for (int t = 0; t < T; ++t) {
    place(x + t * D, window[t], head.positions + t * D, mean, D);
    place(qkv + t * Q, window[t] + D, head.position_qkv + t * Q, mean_qkv, Q);
  }
  clear(x + T * D, (R - T) * D);

  for (int l = 0; l < head.layer_count; ++l) {
    const EncoderLayer& layer = head.layers[l];
    if (l) dense<Then::kStore>(layer.qkv, x, D, 1, R, qkv);
    attend(head, qkv, Q, P, mixed, strip);
    dense<Then::kAdd>(layer.mix, mixed, 1, P, R, x);
    normalise(x, T, head.width, layer.gain1, layer.shift1);
    dense<Then::kRectify>(layer.expand, x, D, 1, R, wide);
    dense<Then::kAdd>(layer.reduce, wide, F, 1, R, x);
    normalise(x, T, head.width, layer.gain2, layer.shift2);
  }

  for (int d = 0; d < D; d += W) {
    Vec sum{};
    for (int t = 0; t < T; ++t) sum += load(x + t * D + d);
    store(mean + d, sum / float(T));
  }
  copy(out, head.classifier_bias, head.classifier.columns);
  add_product(head.classifier, mean, 0, head.width, false, out);
}
