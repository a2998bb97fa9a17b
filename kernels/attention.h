// A vision transformer's attention, on the levels of its int8 maps. Included by target.cpp alone.

// e^x for x <= 0, to 1e-5. Never under 2^-60, whose products would be slow subnormal numbers.
inline Vec rough_exp(Vec x) {
  x = vmax(x * 1.44269504f, splat(-60.f));
  const Vec whole = x + kRounder, r = x - (whole - kRounder);
  const Vec power = (((r * 0.00955399f + 0.0558711f) * r + 0.24024704f) * r + 0.69312796f) * r + 1.f;
  return (Vec)((Words)power + ((Words)whole << 23));
}

// One head's keys and values, ready for `pair_product`. Tokens past the last are zeros.
struct Memory {
  int tokens, padded;
  Pairs *keys, *values;
  float *key_scales, *value_scales;
};

void gather(const Tensor& kept, int head, const Memory& memory) {
  const int T = memory.tokens, P = memory.padded, pairs = (T + 1) / 2;
  const auto key = [&](int t) { return size_t(smaller(t, T)) * kept.blocks + head; };
  const auto value = [&](int t) { return key(t) + kept.blocks / 2; };
  for (int t = 0; t < P; ++t)
    memory.key_scales[t] = kept.scales[key(t)], memory.value_scales[t] = kept.scales[value(t)];
  for (int t = 0; t < P; t += W) {
    Block rows[W];
    for (int r = 0; r < W; ++r) rows[r] = read_levels(kept, key(t + r));
    for (int i = 0; i < kVecs; ++i) {
      Vec tile[W];
      for (int r = 0; r < W; ++r) tile[r] = rows[r].v[i];
      transpose(tile);
      for (int r = 0; r < W; r += 2)
        memory.keys[pair_place(t, (i * W + r) / 2, kBlock / 2)] = pairs_of(tile[r], tile[r + 1]);
    }
  }
  for (int k = 0; k < pairs; ++k) {
    const Block a = read_levels(kept, value(2 * k)), b = read_levels(kept, value(2 * k + 1));
    for (int i = 0; i < kVecs; ++i) memory.values[pair_place(i * W, k, pairs)] = pairs_of(a.v[i], b.v[i]);
  }
}

// From each query's products with the keys' levels to its weights on the values' levels, as terms.
// `units` gives the queries' scales, and gets what 1 in each weighted sum stands for.
__attribute__((noinline)) void softmax(const Memory memory, int count, float* scores, Term* weights,
                                       float* units) {
  const int T = memory.tokens, P = memory.padded;
  const float levels = float(smaller(32767, INT32_MAX / 256 / T));  // so that no sum overflows
  Vec tops[kPixelTile];
  IntVec lane;
  for (int i = 0; i < W; ++i) lane[i] = i;
  for (int r = 0; r < count; ++r) {
    Vec top = splat(-1e30f);
    for (int t = 0; t < T; t += W) {
      const Vec score = load(scores + r * P + t) * load(memory.key_scales + t) * units[r];
      const Vec real = t + W <= T ? score : lane < T - t ? score : splat(-1e30f);
      store(scores + r * P + t, real), top = vmax(top, real);
    }
    tops[r] = largest_in_all(top);
  }
  for (int r = 0; r < count; ++r) {
    Vec total{}, top = splat(1e-30f);
    for (int t = 0; t < T; t += W) {
      const Vec power = rough_exp(load(scores + r * P + t) - tops[r]);
      const Vec weight = power * load(memory.value_scales + t);
      store(scores + r * P + t, weight), total += power, top = vmax(top, weight);
    }
    tops[r] = levels / largest_in_all(top);
    units[r] = 1 / (total_in_all(total)[0] * tops[r][0]);
  }
  for (int r = 0; r < count; ++r)
    for (int t = 0; t < T; t += W) store_terms(weights + r * P + t, load(scores + r * P + t) * tops[r]);
}

// One head, which is one block, of some tokens' attention to all of them.
//
//   source   the queries, already divided by the root of their width
//   scratch  (2 * 64 + 2 + 2 * kPixelTile) * (tokens rounded up to 64) floats
void attention(const Step& step, const int32_t* pixels, int count, int head, float* scratch) {
  const int T = step.other.pixels, P = round_up(T, kPairPanel);
  float *scales = scratch + 2 * kBlock * P, *scores = scales + 2 * P;
  Term* weights = (Term*)(scores + kPixelTile * P);
  const Memory memory{T, P, (Pairs*)scratch, (Pairs*)(scratch + kBlock * P), scales, scales + P};
  gather(step.other, head, memory);
  const auto in_order = [](int k) { return 2 * k; };
  for (; count > 0; count -= kBatch, pixels += kBatch) {
    alignas(64) float mixed[kBatch * kBlock], units[kBatch];
    in_tiles(0, smaller(count, kBatch), [&](auto n, int first) {
      alignas(64) Term queries[n.value][kBlock];
      const Term* rows[n.value];
      for (int r = 0; r < n.value; ++r) {
        const size_t at = size_t(pixels[first + r]) * step.source.blocks + head;
        const Block x = read_levels(step.source, at);
        for (int i = 0; i < kVecs; ++i) store_terms(queries[r] + i * W, x.v[i]);
        rows[r] = queries[r], units[first + r] = step.source.scales[at];
      }
      pair_product<n.value>(rows, in_order, kBlock / 2, memory.keys, P, scores);
      softmax(memory, n.value, scores, weights, units + first);
      for (int r = 0; r < n.value; ++r) rows[r] = weights + r * P;
      pair_product<n.value>(rows, in_order, (T + 1) / 2, memory.values, kBlock, mixed + first * kBlock);
    });
    write_blocks(step.target, pixels, smaller(count, kBatch), head, 0, [&](int r) {
      Block x = load_block(mixed + r * kBlock);
      for (Vec& v : x.v) v *= units[r];
      return x;
    });
  }
}
