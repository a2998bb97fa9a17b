// Prints the most int8 multiply-adds a second that one core does with the kernels' instructions,
// on sums that stay in registers. Build it with -march=native.
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <utility>

#if defined(__AVX512BW__)
#define EDGEVID_LANES 16
#elif defined(__AVX2__)
#define EDGEVID_LANES 8
#else
#define EDGEVID_LANES 4
#endif
#include "../kernels/kernels.h"
using namespace edgevid;
#include "../kernels/simd.h"
//
#include "../kernels/blocks.h"

int main(int count, char**) {
  constexpr int kSums = 12, kRounds = 1000000;
  double best = 1e9;
  IntVec sums[kSums] = {}, a = count + IntVec{}, w = a;
  for (int trial = 0; trial < 30; ++trial) {
    const clock_t started = clock();
    for (int i = 0; i < kRounds; ++i) {
#pragma GCC unroll 12
      for (IntVec& sum : sums) sum = pinned(add_products(sum, a = pinned(a), w));
    }
    best = std::min(best, double(clock() - started) / CLOCKS_PER_SEC);
  }
  for (const IntVec& sum : sums) count += sum[0];
  std::printf("%g %d\n", 4. * W * kSums * kRounds / best, count);
}
