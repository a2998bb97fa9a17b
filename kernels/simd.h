// A vector of W floats, on the compiler's vector extensions. Included by target.cpp alone.

constexpr int W = EDGEVID_LANES;
typedef float Vec __attribute__((vector_size(4 * W)));
typedef int32_t IntVec __attribute__((vector_size(4 * W)));
typedef uint32_t Words __attribute__((vector_size(4 * W)));

inline Vec splat(float x) { return x - Vec{}; }
// GCC makes two instructions of the general form on x86, in case of NaNs.
#if defined(__AVX512F__)
inline Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec vmin(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(__AVX2__)
inline Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec vmin(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
inline Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
inline Vec vmin(Vec a, Vec b) { return a < b ? a : b; }
#endif
inline Vec magnitude(Vec v) { return (Vec)((Words)v & 0x7fffffff); }
inline int smaller(int a, int b) { return a < b ? a : b; }

inline Vec load(const float* p) {
  Vec v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}

inline void store(float* p, Vec v) { __builtin_memcpy(p, &v, sizeof v); }
inline void copy(float* to, const float* from, int n) { __builtin_memcpy(to, from, 4 * size_t(n)); }
inline void clear(float* p, int n) { __builtin_memset(p, 0, 4 * size_t(n)); }

inline void store_first(float* p, Vec v, int n) {
  if (n == W) return store(p, v);
  for (int i = 0; i < n; ++i) p[i] = v[i];
}

// GCC widens a byte vector lane by lane on x86 unless it is given the instruction.
inline Vec load_bytes(const uint8_t* p) {
#if defined(__AVX512F__)
  IntVec wide = (IntVec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p));
#elif defined(__AVX2__)
  IntVec wide = (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
#else
  typedef uint8_t Bytes __attribute__((vector_size(W)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * W)));
  Bytes bytes;
  __builtin_memcpy(&bytes, p, W);
  IntVec wide = __builtin_convertvector(__builtin_convertvector(bytes, Shorts), IntVec);
#endif
  return __builtin_convertvector(wide, Vec);
}

inline float sum_lanes(Vec v) {
  float total = 0;
  for (int i = 0; i < W; ++i) total += v[i];
  return total;
}

inline Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < W; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// For x >= 0; halves round up, as they do in Pillow and OpenCV.
inline Vec round_positive(Vec x) {
  return __builtin_convertvector(__builtin_convertvector(x + 0.5f, IntVec), Vec);
}

// e^x for x <= 0, to 3e-7 relative: 2^-n times a Taylor series on the remainder.
inline Vec exp_negative(Vec x) {
  x = vmax(x, splat(-80.f));
  IntVec n = __builtin_convertvector(x * -1.44269504f + 0.5f, IntVec);
  Vec whole = __builtin_convertvector(n, Vec);
  Vec r = x + whole * 0.693359375f - whole * 2.12194440e-4f;
  Vec series = r * (1.f / 720) + 1.f / 120;
  series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
  return (series * r + 1.f) * (Vec)((127 - n) << 23);
}

// Swaps the off-diagonal S-wide blocks of two rows.
template <int S, int... I>
inline void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  Vec low = __builtin_shufflevector(a, b, (I & S ? W + I - S : I)...);
  b = __builtin_shufflevector(a, b, (I & S ? W + I : I + S)...);
#else
  Vec low = __builtin_shuffle(a, b, IntVec{(I & S ? W + I - S : I)...});
  b = __builtin_shuffle(a, b, IntVec{(I & S ? W + I : I + S)...});
#endif
  a = low;
}

// `join` of all lanes, in every lane.
template <int S = W / 2, class Join>
inline Vec fold(Vec a, Join join) {
  Vec b = a;
  swap_blocks<S>(a, b, std::make_integer_sequence<int, W>{});
  if constexpr (S > 1) return fold<S / 2>(join(a, b), join);
  return join(a, b);
}

// Lane i of the result is `join` of all lanes of v[i], for N of at most W. Pairs of vectors share
// each step, so this costs far less than folding them one by one.
template <int N, int S = 1, class Join>
__attribute__((always_inline)) inline Vec fold_each(const Vec* v, Join join) {
  if constexpr (S == W) return v[0];
  else {
    Vec joined[(N + 1) / 2];
#pragma GCC unroll 8
    for (int i = 0; i < N; i += 2) {
      Vec a = v[i], b = v[smaller(i + 1, N - 1)];
      swap_blocks<S>(a, b, std::make_integer_sequence<int, W>{});
      joined[i / 2] = join(a, b);
    }
    return fold_each<(N + 1) / 2, 2 * S>(joined, join);
  }
}

inline Vec total_in_all(Vec v) { return fold(v, [](Vec a, Vec b) { return a + b; }); }
inline Vec largest_in_all(Vec v) { return fold(v, [](Vec a, Vec b) { return vmax(a, b); }); }

// Keeps a running sum in one register. Left alone, GCC regroups integer sums and spills them.
inline IntVec pinned(IntVec v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Unrolling pays where a step is one instruction; elsewhere it only makes the build slow.
#if defined(__AVX2__)
#define EDGEVID_UNROLL_BLOCK _Pragma("GCC unroll 16")
#else
#define EDGEVID_UNROLL_BLOCK _Pragma("GCC unroll 1")
#endif

template <int S = W / 2>
__attribute__((always_inline)) inline void transpose(Vec (&tile)[W]) {
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i)
    if (!(i & S)) swap_blocks<S>(tile[i], tile[i + S], std::make_integer_sequence<int, W>{});
  if constexpr (S > 1) transpose<S / 2>(tile);
}
