// The steps of an int8 backbone, each on a list of pixels. Included by target.cpp alone.
//
// A convolution is a product with the source pixels that a table names, so a few scattered pixels
// cost no more each than a whole picture. That is what lets a stream compute only what changed.

// Calls tile(rows, first) for runs of up to kPixelTile items, with `rows` a constant.
template <int R = kPixelTile, class Tile>
inline void in_tiles(int first, int count, Tile tile) {
  for (; first + R <= count; first += R) tile(std::integral_constant<int, R>{}, first);
  if constexpr (R > 1) in_tiles<R - 1>(first, count, tile);
}

// One block of a product's outputs, and weights that will be wanted soon.
struct Product {
  Tensor source;
  int taps;
  int32_t padding;  // the source pixel whose taps may be left out, or -1
  const int32_t* panels;
  size_t panel_words;
  const char* ahead;
  int lines;  // of those to fetch with each block
};

// out[R, 64] = the products of R pixels, whose taps read the source pixels reads[r].
template <int R>
__attribute__((noinline)) void add_taps(Product& job, const int32_t* const* reads, float* out) {
  const int blocks = job.source.blocks;
  for (int column = 0; column < kBlock; column += kPanel) {
    const int32_t* weights = job.panels + column / kPanel * job.panel_words;
    Vec total[R][kPanelVecs] = {};
    for (int tap = 0; tap < job.taps; ++tap) {
      size_t at[R];
      int32_t differs = 0;
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) at[r] = size_t(reads[r][tap]) * blocks * kBlock, differs |= reads[r][tap] ^ job.padding;
      if (!differs) {
        weights += blocks * kPackedWords * kPanel;
        continue;
      }
      const uint8_t* data = job.source.data;
      for (int b = 0; b < blocks; ++b, weights += kPackedWords * kPanel, data += kBlock) {
        for (int line = 0; line < job.lines; ++line) __builtin_prefetch(job.ahead + 64 * line, 0, 2);
        job.ahead += 64 * job.lines;
        IntVec sum[R][kPanelVecs];
        for (auto& row : sum)
          for (int v = 0; v < kPanelVecs; ++v) row[v] = load_words(weights + v * W);
        EDGEVID_UNROLL_BLOCK
        for (int i = 0; i < 16; ++i) {
          IntVec w[kPanelVecs];
          for (int v = 0; v < kPanelVecs; ++v) w[v] = load_words(weights + (1 + i) * kPanel + v * W);
#pragma GCC unroll 8
          for (int r = 0; r < R; ++r) {
            const int32_t word = word_at(data + at[r] + 4 * i);
#pragma GCC unroll 4
            for (int v = 0; v < kPanelVecs; ++v)
              sum[r][v] = pinned(add_products(sum[r][v], word + IntVec{}, w[v]));
          }
        }
#pragma GCC unroll 8
        for (int r = 0; r < R; ++r) {
          const Vec scale = splat(job.source.scales[at[r] / kBlock + b]);
#pragma GCC unroll 4
          for (int v = 0; v < kPanelVecs; ++v)
            total[r][v] += scale * scaled(sum[r][v], load_words(weights + 17 * kPanel + v * W));
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVecs; ++v) store(out + r * kBlock + column + v * W, total[r][v]);
  }
}

// Bit i is set if word i of a block is not zero.
inline unsigned words_in_use(const uint8_t* block) {
  unsigned used = 0;
#if defined(__AVX2__)
  for (int half = 0; half < 2; ++half) {
    const __m256i words = _mm256_loadu_si256((const __m256i*)block + half);
    used |= _mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(words, _mm256_setzero_si256())) << 8 * half;
  }
  return used ^ 0xffff;
#else
  for (int i = 0; i < 16; ++i) used |= unsigned(word_at(block + 4 * i) != 0) << i;
  return used;
#endif
}

// As add_taps, for an unsigned source that is mostly zeros: pixel by pixel, and only its words
// that are not zero.
__attribute__((noinline)) void add_sparse_taps(const Product job, const int32_t* const* reads,
                                               int pixels, float* out) {
  const auto at = [&](const int32_t* weights, int v) {
    return load_words(weights + v / kPanelVecs * job.panel_words + v % kPanelVecs * W);
  };
  clear(out, pixels * kBlock);
  const int32_t* weights = job.panels;
  for (int tap = 0; tap < job.taps; ++tap) {
    size_t first[kPixelTile];
    for (int r = 0; r < pixels; ++r) first[r] = size_t(reads[r][tap]) * job.source.blocks;
    for (int b = 0; b < job.source.blocks; ++b, weights += kPackedWords * kPanel) {
      unsigned used[kPixelTile];
      for (int r = 0; r < pixels; ++r) used[r] = words_in_use(job.source.data + (first[r] + b) * kBlock);
      for (int r = 0; r < pixels; ++r) {
        const uint8_t* row = job.source.data + (first[r] + b) * kBlock;
        IntVec sum[kVecs] = {};
        for (unsigned left = used[r]; left; left &= left - 1) {
          const int i = __builtin_ctz(left);
          const IntVec words = word_at(row + 4 * i) + IntVec{};
#pragma GCC unroll 16
          for (int v = 0; v < kVecs; ++v)
            sum[v] = pinned(add_products(sum[v], words, at(weights + (1 + i) * kPanel, v)));
        }
        const Vec scale = splat(job.source.scales[first[r] + b]);
#pragma GCC unroll 16
        for (int v = 0, c = r * kBlock; v < kVecs; ++v, c += W)
          store(out + c, load(out + c) + scale * scaled(sum[v], at(weights + 17 * kPanel, v)));
      }
    }
  }
}

// x times a polynomial fit of the normal distribution function: within 3e-4 up to x = 10.
inline Vec gelu(Vec x) {
  x = vmax(x, splat(-3.8f));
  const Vec z = vmin(x, splat(3.8f)), s = z * z;
  Vec series = (s * 3.55710593e-8f - 2.23150900e-6f) * s + 6.02157890e-5f;
  series = (((series * s - 9.31231542e-4f) * s + 9.34333998e-3f) * s - 6.58739414e-2f) * s;
  return x * ((series + 0.398911225f) * z + 0.5f);
}

// What follows any product: gain, bias, the skip connection, the activation, and rounding.
template <Activation activation, bool kSkip>
void finish_as(const Step& step, const int32_t* pixels, int count, int block, const float* sums) {
  Block gain = load_block(step.gain + block * kBlock);
  if (step.op == Op::kPatches)
    for (Vec& v : gain.v) v *= step.frame_scale;
  const Tensor other = step.other;
  write_blocks(step.target, pixels, count, block, step.tolerance, [&](int r) {
    const float* bias = step.bias + size_t(pixels[r]) * step.bias_stride + block * kBlock;
    Block x = kSkip ? read_block(other, pixels[r], block) : Block{};
    for (int i = 0; i < kVecs; ++i) {
      Vec v = load(sums + r * kBlock + i * W) * gain.v[i] + load(bias + i * W);
      if constexpr (kSkip) v += x.v[i];
      if constexpr (activation == Activation::kRelu) v = vmax(v, Vec{});
      if constexpr (activation == Activation::kGelu) v = gelu(v);
      x.v[i] = v;
    }
    if (step.centre)
      for (int i = 0; i < kVecs; ++i) x.v[i] -= load(step.centre + block * kBlock + i * W);
    return x;
  });
}

void finish(const Step& step, const int32_t* pixels, int count, int block, const float* sums) {
  constexpr decltype(&finish) kinds[3][2] = {
      {finish_as<Activation::kNone, false>, finish_as<Activation::kNone, true>},
      {finish_as<Activation::kRelu, false>, finish_as<Activation::kRelu, true>},
      {finish_as<Activation::kGelu, false>, finish_as<Activation::kGelu, true>}};
  kinds[int(step.activation)][step.other.data != nullptr](step, pixels, count, block, sums);
}

// fill(rows, pixels, sums) gives a tile's sums, as `in_tiles` calls it.
template <class Fill>
inline void compute(const Step& step, const int32_t* pixels, int count, int block, Fill fill) {
  alignas(64) float sums[kBatch * kBlock];
  for (; count > 0; count -= kBatch, pixels += kBatch) {
    const int batch = smaller(count, kBatch);
    in_tiles(0, batch, [&](auto n, int first) {
      for (int r = 0; r < n.value; ++r) {
        fetch_block(step.target, pixels[first + r], block);
        if (step.other.data) fetch_block(step.other, pixels[first + r], block);
      }
      fill(n, pixels + first, sums + first * kBlock);
    });
    finish(step, pixels, batch, block, sums);
  }
}

// The first layer, in 16 bits: 8 would lose a dim scene's detail.
//
//   weights  as `pack_pairs` leaves them, with `taps` pairs
void patches(const Step& step, const int32_t* pixels, int count, int block) {
  const Pairs* weights = (const Pairs*)step.weights + pair_place(block * kBlock, 0, step.taps);
  compute(step, pixels, count, block, [&](auto n, const int32_t* tile, float* sums) {
    const Term* rows[n.value];
    for (int r = 0; r < n.value; ++r) rows[r] = (const Term*)step.frame + step.reads[tile[r]];
    const auto index = [patch = step.patch](int k) { return patch[k]; };
    pair_product<n.value>(rows, index, step.taps, weights, kBlock, sums);
  });
}

// A convolution or a linear layer. A tap that is padding for a whole tile is left out.
//
//   weights  as `pack_weights` leaves them, with the blocks of each tap in turn
void product(const Step& step, const int32_t* pixels, int count, int block) {
  const Tensor& source = step.source;
  const bool padding_is_zero = source.scales[size_t(source.pixels) * source.blocks] == 0;
  const size_t panel_words = size_t(step.taps) * source.blocks * kPackedWords * kPanel;
  const int32_t* panels = (const int32_t*)step.weights + block * (kBlock / kPanel) * panel_words;
  // With few pixels, waiting for the weights would take longer than using them.
  const void* next = block + 1 < step.target.blocks ? panels + kBlock / kPanel * panel_words : step.next_weights;
  const int tiles = (count + kPixelTile - 1) / kPixelTile, lines = kPackedWords * kPanel / 16;
  Product job{source, step.taps, padding_is_zero ? source.pixels : -1, panels, panel_words,
              (const char*)next, (lines + tiles - 1) / tiles};
  compute(step, pixels, count, block, [&](auto n, const int32_t* tile, float* sums) {
    const int32_t* reads[n.value];
    for (int r = 0; r < n.value; ++r) reads[r] = step.reads + size_t(tile[r]) * step.taps;
    // With VNNI or a dot product, finding the zeros would cost what it saves.
    if (kPairs && step.sparse) return add_sparse_taps(job, reads, n.value, sums);
    add_taps<n.value>(job, reads, sums);
  });
}

// Max pooling of a rectified source, for which padding with zeros changes nothing.
void maximum(const Step& step, const int32_t* pixels, int count, int block) {
  for (; count > 0; count -= kBatch, pixels += kBatch) {
    write_blocks(step.target, pixels, smaller(count, kBatch), block, step.tolerance, [&](int r) {
      const int32_t* reads = step.reads + size_t(pixels[r]) * step.taps;
      Block top = read_block(step.source, reads[0], block);
      for (int tap = 1; tap < step.taps; ++tap) {
        const Block x = read_block(step.source, reads[tap], block);
        for (int i = 0; i < kVecs; ++i) top.v[i] = vmax(top.v[i], x.v[i]);
      }
      return top;
    });
  }
}

// Layer norm of a float source.
void layer_norm(const Step& step, const int32_t* pixels, int count) {
  const int width = step.source.blocks * kBlock;
  for (; count > 0; count -= kBatch, pixels += kBatch) {
    const int tile = smaller(count, kBatch);
    const float* rows[kBatch];
    Vec means[kBatch], inverses[kBatch];
    for (int r = 0; r < tile; ++r) {
      const float* row = rows[r] = (const float*)step.source.data + size_t(pixels[r]) * width;
      Vec sum{}, squares{};
      for (int c = 0; c < width; c += W) sum += load(row + c);
      const Vec mean = means[r] = total_in_all(sum) / float(width);
      for (int c = 0; c < width; c += W) squares += (load(row + c) - mean) * (load(row + c) - mean);
      inverses[r] = splat(1 / __builtin_sqrtf(total_in_all(squares)[0] / width + step.epsilon));
    }
    for (int b = 0; b < step.source.blocks; ++b) {
      write_blocks(step.target, pixels, tile, b, 0, [&](int r) {
        Block x;
        for (int i = 0, c = b * kBlock; i < kVecs; ++i, c += W)
          x.v[i] = (load(rows[r] + c) - means[r]) * inverses[r] * load(step.gain + c) + load(step.bias + c);
        return x;
      });
    }
  }
}

// Weighted sums over the whole source.
//
//   weights  [target pixels, source pixels] f32
void average(const Step& step, const int32_t* pixels, int count, int block) {
  for (; count > 0; count -= kBatch, pixels += kBatch) {
    write_blocks(step.target, pixels, smaller(count, kBatch), block, 0, [&](int r) {
      const float* weights = (const float*)step.weights + size_t(pixels[r]) * step.source.pixels;
      Block sum{};
      for (int pixel = 0; pixel < step.source.pixels; ++pixel) {
        if (weights[pixel] == 0) continue;
        const Block x = read_block(step.source, pixel, block);
        for (int i = 0; i < kVecs; ++i) sum.v[i] += weights[pixel] * x.v[i];
      }
      return sum;
    });
  }
}

// A float layer from all of a float source to a target of one pixel.
//
//   weights  [blocks, source pixels * channels, 64] f32
void embedding(const Step& step, const int32_t* pixel, int block, float* sums) {
  const size_t terms = size_t(step.source.pixels) * step.source.blocks * kBlock;
  const float* weights = (const float*)step.weights + block * terms * kBlock;
  Block sum{};
  for (size_t k = 0; k < terms; ++k, weights += kBlock)
    for (int i = 0; i < kVecs; ++i) sum.v[i] += ((const float*)step.source.data)[k] * load(weights + i * W);
  store_block(sums, sum);
  finish(step, pixel, 1, block, sums);
}

// Zero, as a target that is stored less its centre holds it.
void centre_padding(const Step& step) {
  const int32_t pixel = step.target.pixels;
  for (int b = 0; b < step.target.blocks; ++b) {
    write_blocks(step.target, &pixel, 1, b, 0, [&](int) {
      Block x = load_block(step.centre + b * kBlock);
      for (Vec& v : x.v) v = -v;
      return x;
    });
  }
  step.target.changed[pixel] = 0;
}

void attention(const Step&, const int32_t* pixels, int count, int head, float* scratch);

void run_step(const Step& step, const int32_t* pixels, int count, int block, float* scratch) {
  switch (step.op) {
    case Op::kPatches: return patches(step, pixels, count, block);
    case Op::kProduct: return product(step, pixels, count, block);
    case Op::kMaximum: return maximum(step, pixels, count, block);
    case Op::kNorm: return layer_norm(step, pixels, count);
    case Op::kAttention: return attention(step, pixels, count, block, scratch);
    case Op::kAverage: return average(step, pixels, count, block);
    case Op::kEmbedding: return embedding(step, pixels, block, scratch);
  }
}
