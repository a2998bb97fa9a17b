// Products of 16-bit whole numbers, for what 8 bits would spoil. Included by target.cpp alone.
//
// x86 multiplies and adds two such terms in the time of one float. Elsewhere they stay floats.

constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 rounds, into the low bits

#if defined(__AVX2__)
typedef int16_t Term;
typedef IntVec Pairs;  // two terms in each lane
typedef IntVec Sums;

inline void store_terms(Term* p, Vec v) {
  typedef int16_t Narrow __attribute__((vector_size(2 * W)));
  const Narrow terms = __builtin_convertvector((IntVec)(v + kRounder), Narrow);
  __builtin_memcpy(p, &terms, sizeof terms);
}
inline Pairs pairs_of(Vec a, Vec b) {
  return (IntVec)(((Words)(a + kRounder) & 0xffff) | (Words)(b + kRounder) << 16);
}
inline Pairs pair_at(const Term* p) { return word_at(p) + IntVec{}; }
inline Sums add_pairs(Sums sum, Pairs a, Pairs b) {
#if defined(__AVX512VNNI__)
  return pinned((IntVec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b));
#elif defined(__AVX512BW__)
  return pinned(sum + (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVXVNNI__)
  return pinned((IntVec)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b));
#else
  return pinned(sum + (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
}
constexpr int kPairVecs = kPanelVecs;
#else
typedef float Term;
struct Pairs {
  Vec first, second;
};
typedef Vec Sums;

inline void store_terms(Term* p, Vec v) { store(p, v + kRounder - kRounder); }
inline Pairs pairs_of(Vec a, Vec b) { return {a + kRounder - kRounder, b + kRounder - kRounder}; }
inline Pairs pair_at(const Term* p) { return {splat(p[0]), splat(p[1])}; }
inline Sums add_pairs(Sums sum, Pairs a, Pairs b) { return sum + a.first * b.first + a.second * b.second; }
constexpr int kPairVecs = 2;
#endif
constexpr int kPairPanel = kPairVecs * W;

// Where the vector of pair k that starts at `column` lies among weights of `count` pairs.
inline size_t pair_place(int column, int k, int count) {
  return (size_t(column / kPairPanel) * count + k) * kPairVecs + column % kPairPanel / W;
}

// out[r][columns] = sum over k of the two terms at rows[r][index(k)] times pair k of the weights.
template <int R, class Index>
__attribute__((noinline)) void pair_product(const Term* const* rows, Index index, int count,
                                            const Pairs* weights, int columns, float* out) {
  for (int column = 0; column < columns; column += kPairPanel) {
    Sums sum[R][kPairVecs] = {};
    for (int k = 0; k < count; ++k, weights += kPairVecs) {
      const ptrdiff_t at = index(k);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const Pairs factors = pair_at(rows[r] + at);
#pragma GCC unroll 4
        for (int v = 0; v < kPairVecs; ++v) sum[r][v] = add_pairs(sum[r][v], factors, weights[v]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kPairVecs; ++v)
        store(out + r * columns + column + v * W, __builtin_convertvector(sum[r][v], Vec));
  }
}

// weights [2 * count, columns], of at most 32767, as `pair_product` reads them.
void pack_pairs(const float* weights, int count, int columns, void* packed) {
  for (int column = 0; column < columns; column += W)
    for (int k = 0; k < count; ++k) {
      const float* first = weights + size_t(2 * k) * columns + column;
      ((Pairs*)packed)[pair_place(column, k, count)] = pairs_of(load(first), load(first + columns));
    }
}

// Writes the values as terms of at most kFrameLevels, and returns what one level stands for. That
// is the same for all ordinary frames, so a pixel's result does not depend on the others.
float frame_terms(const float* values, int count, void* terms) {
  float tail[W] = {}, range = 4;
  const int whole = count / W * W;
  copy(tail, values + whole, count - whole);
  Vec top = magnitude(load(tail));
  for (int i = 0; i < whole; i += W) top = vmax(top, magnitude(load(values + i)));
  for (const float peak = largest_in_all(top)[0]; range < peak;) range *= 2;
  for (int i = 0; i <= whole; i += W)
    store_terms((Term*)terms + i, load(i < whole ? values + i : tail) * (kFrameLevels / range));
  return range / kFrameLevels;
}
