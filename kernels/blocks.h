// Blocks of 64 channels: to and from 8 bits, and their products. Included by target.cpp alone.

constexpr int kVecs = kBlock / W;
// Vectors of outputs computed together. With kPixelTile, their sums nearly fill the registers:
// AVX-512's hold both a block's sums and the running totals.
#if defined(__aarch64__)
constexpr int kPanelVecs = 4;
#else
constexpr int kPanelVecs = 2;
#endif
constexpr int kPanel = kPanelVecs * W;

typedef int16_t Halves __attribute__((vector_size(4 * W)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(4 * W)));

// add_products: to each lane of `sum`, the four products of a's unsigned and w's signed bytes, give
// or take a constant times w's. With kPairs a lane is two 16-bit sums that wrap, of two products.
#if defined(__AVX512VNNI__)
constexpr bool kPairs = false;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)w);
}
#elif defined(__AVXVNNI__)
constexpr bool kPairs = false;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)w);
}
#elif defined(__AVX512BW__)
constexpr bool kPairs = true;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  return (IntVec)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)a, (__m512i)w));
}
#elif defined(__AVX2__)
constexpr bool kPairs = true;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  return (IntVec)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)a, (__m256i)w));
}
#elif defined(__ARM_FEATURE_DOTPROD) && EDGEVID_LANES == 4
constexpr bool kPairs = false;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  return (IntVec)vdotq_s32((int32x4_t)sum, (int8x16_t)(a ^ int32_t(0x80808080)), (int8x16_t)w);
}
#elif EDGEVID_LANES == 16  // VNNI's arithmetic on any processor, for the tests
constexpr bool kPairs = false;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  for (int bit = 0; bit < 32; bit += 8)
    sum += (a >> bit & 255) * ((IntVec)((Words)w << (24 - bit)) >> 24);
  return sum;
}
#else
constexpr bool kPairs = true;
inline IntVec add_products(IntVec sum, IntVec a, IntVec w) {
  const auto x = (UnsignedHalves)a;
  const auto low = (UnsignedHalves)((Halves)((UnsignedHalves)w << 8) >> 8);
  return (IntVec)((UnsignedHalves)sum + (x & 255) * low + (x >> 8) * (UnsignedHalves)((Halves)w >> 8));
}
#endif

// A block's sums times its scale, which `pack_weights` stored in the form that this needs.
inline Vec scaled(IntVec sum, IntVec scale) {
  if constexpr (!kPairs) return __builtin_convertvector(sum, Vec) * (Vec)scale;
#if defined(__AVX512BW__)
  sum = (IntVec)_mm512_madd_epi16((__m512i)sum, (__m512i)scale);
#elif defined(__AVX2__)
  sum = (IntVec)_mm256_madd_epi16((__m256i)sum, (__m256i)scale);
#else
  sum = (((IntVec)((Words)sum << 16) >> 16) + (sum >> 16)) * (scale >> 16);
#endif
  return __builtin_convertvector(sum, Vec);
}

inline IntVec load_words(const void* p) {
  IntVec v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}

inline int32_t word_at(const void* p) {
  int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return word;
}

inline void store_words(void* p, IntVec v) { __builtin_memcpy(p, &v, sizeof v); }
inline int zero_level(Kind kind) { return kind == Kind::kSigned ? 128 : 0; }

// packed [outputs / kPanel, blocks, kPackedWords, kPanel]. The starting sum cancels what a block of
// zeros would give, whatever level stands for zero and whatever `add_products` adds.
void pack_weights(const int8_t* weights, const int16_t* scales, int outputs, int blocks,
                  Kind source, int32_t* packed) {
  const IntVec zeros = int32_t(zero_level(source) * 0x01010101u) + IntVec{};
  for (int first = 0; first < outputs; first += W) {
    for (int b = 0; b < blocks; ++b) {
      int32_t* out =
          packed + (size_t(first / kPanel) * blocks + b) * kPackedWords * kPanel + first % kPanel;
      IntVec offset{};
      for (int i = 0; i < 16; ++i) {
        uint8_t* word = (uint8_t*)(out + (1 + i) * kPanel);
        for (int lane = 0; lane < W; ++lane)
          for (int j = 0; j < 4; ++j)
            word[4 * lane + j] = weights[(size_t(first + lane) * blocks + b) * kBlock + 16 * j + i];
        offset = add_products(offset, zeros, load_words(word));
      }
      store_words(out, kPairs ? (IntVec)(-(UnsignedHalves)offset) : -offset);
      IntVec scale;
      for (int lane = 0; lane < W; ++lane) scale[lane] = scales[size_t(first + lane) * blocks + b];
      store_words(out + 17 * kPanel,
                  kPairs ? scale << 16 | scale : (IntVec)__builtin_convertvector(scale, Vec));
    }
  }
}

struct Block {
  Vec v[kVecs];
};

__attribute__((always_inline)) inline Block load_block(const float* p) {
  Block x;
  for (int i = 0; i < kVecs; ++i) x.v[i] = load(p + i * W);
  return x;
}

__attribute__((always_inline)) inline void store_block(float* p, const Block& x) {
  for (int i = 0; i < kVecs; ++i) store(p + i * W, x.v[i]);
}

// The whole numbers of a block that is not of floats.
__attribute__((always_inline)) inline Block read_levels(const Tensor& t, size_t at) {
  Block x;
  for (int i = 0; i < 16 / W; ++i) {
    const IntVec words = load_words(t.data + at * kBlock + 4 * W * i);
    for (int j = 0; j < 4; ++j)
      x.v[16 / W * j + i] = __builtin_convertvector((words >> 8 * j & 255) - zero_level(t.kind), Vec);
  }
  return x;
}

__attribute__((always_inline)) inline Block read_block(const Tensor& t, int pixel, int block) {
  const size_t at = size_t(pixel) * t.blocks + block;
  if (t.kind == Kind::kFloat) return load_block((const float*)t.data + at * kBlock);
  Block x = read_levels(t, at);
  for (Vec& v : x.v) v *= t.scales[at];
  return x;
}

// A stream keeps every map from frame to frame, so most have left the cache by their next turn.
__attribute__((always_inline)) inline void fetch_block(const Tensor& t, int pixel, int block) {
  const size_t at = size_t(pixel) * t.blocks + block;
  if (t.kind == Kind::kFloat) {
    for (int line = 0; line < 4; ++line) __builtin_prefetch(t.data + (4 * at + line) * kBlock);
  } else {
    __builtin_prefetch(t.data + at * kBlock);
    __builtin_prefetch(t.scales + at);
  }
}

// Writes one block of up to kBatch pixels, whose values are make(0), make(1) and so on.
// Finding a scale is a long chain of steps that wait for each other, so each lane does one pixel's.
template <class Make>
inline void write_blocks(const Tensor& t, const int32_t* pixels, int count, int block,
                         float tolerance, Make make) {
  constexpr int kLanes = W < 8 ? W : 8;
  static_assert(kBatch % kLanes == 0);
  const Tensor to = t;  // or each store of bytes would make the compiler read `t` again
  Block values[kBatch];
  Vec first[kBatch], second[kBatch], peak[kBatch], change[kBatch];
  const bool is_signed = t.kind == Kind::kSigned;
  for (int r = 0; r < count; ++r) {
    const Block x = make(r);
    Vec squares[2] = {}, top{}, moved{};
    for (int i = 0; i < kVecs; ++i) values[r].v[i] = x.v[i];
    for (int i = 0; i < kVecs; ++i) squares[2 * i / kVecs] += x.v[i] * x.v[i];
    if (is_signed)
      for (const Vec& v : x.v) top = vmax(top, magnitude(v));
    if (tolerance > 0) {
      const Block before = read_block(t, pixels[r], block);
      moved = (squares[0] + squares[1]) * -(tolerance * tolerance);
      for (int i = 0; i < kVecs; ++i) moved += (x.v[i] - before.v[i]) * (x.v[i] - before.v[i]);
    }
    first[r] = squares[0], second[r] = squares[1], peak[r] = top, change[r] = moved;
  }
  for (int r = count; r % kLanes; ++r) first[r] = second[r] = peak[r] = change[r] = Vec{};

  float scales[kBatch + W], inverses[kBatch + W], changes[kBatch + W];
  const auto add = [](Vec a, Vec b) { return a + b; };
  for (int r = 0; r < count; r += kLanes) {
    if (tolerance > 0) store(changes + r, fold_each<kLanes>(change + r, add));
    if (t.kind == Kind::kFloat) continue;
    // Rounding lengthens a half by at most sqrt(32) / 2, which takes 252 to under 255.
    const Vec square = vmax(fold_each<kLanes>(first + r, add), fold_each<kLanes>(second + r, add));
    Vec scale = square_root(square * (1.f / (252 * 252)) + 1e-30f);
    if (is_signed)
      scale = vmax(scale, fold_each<kLanes>(peak + r, [](Vec a, Vec b) { return vmax(a, b); }) * (1.f / 127));
    store(scales + r, scale), store(inverses + r, 1.f / scale);
  }
  int rows[kBatch], kept = 0;
  for (int r = 0; r < count; ++r) {
    rows[kept] = r;
    kept += !(tolerance > 0 && changes[r] <= 0);
  }

  // Adding 2^23 rounds, and leaves the level in the low byte with zeros in the two above it.
  const Vec shift = splat(8388608.f + zero_level(t.kind));
  for (int k = 0; k < kept; ++k) {
    const int r = rows[k];
    __atomic_store_n(to.changed + pixels[r], 1, __ATOMIC_RELAXED);  // as may other blocks' threads
    const size_t at = size_t(pixels[r]) * to.blocks + block;
    if (to.kind == Kind::kFloat) {
      store_block((float*)to.data + at * kBlock, values[r]);
      continue;
    }
    to.scales[at] = scales[r];
    const Vec inverse = splat(inverses[r]), *x = values[r].v;
    for (int i = 0; i < 16 / W; ++i) {
      Words words = (Words)(x[i] * inverse + shift) & 255;
      for (int j = 1; j < 4; ++j) words |= (Words)(x[16 / W * j + i] * inverse + shift) << 8 * j;
      store_words(to.data + at * kBlock + 4 * W * i, (IntVec)words);
    }
  }
}

void read_tensor(const Tensor& t, float* out) {
  for (int pixel = 0; pixel < t.pixels; ++pixel)
    for (int b = 0; b < t.blocks; ++b, out += kBlock) store_block(out, read_block(t, pixel, b));
}
