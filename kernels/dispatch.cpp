#include "dispatch.h"

#include <stdexcept>
#include <utility>
#if defined(EDGEVID_HAS_dotprod)
#include <sys/auxv.h>
#endif

namespace edgevid {
namespace baseline { extern const Kernels kernels; }
namespace wide { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avxvnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512vnni { extern const Kernels kernels; }
namespace dotprod { extern const Kernels kernels; }

namespace {
using Choices = std::vector<std::pair<std::string, const Kernels*>>;

#if defined(__x86_64__)
struct Leaf {
  unsigned a, b, c, d;
  explicit Leaf(unsigned leaf, unsigned part = 0) {
    asm("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(part));
  }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Not __builtin_cpu_supports, which needs a library that clang-cl does not link.
void add_avx(Choices& found) {
  constexpr unsigned kFma = 1 << 12, kXgetbv = 1 << 27, kAvx = 1 << 28;        // leaf 1, c
  constexpr unsigned kAvx2 = 1 << 5, kAvx512F = 1 << 16, kAvx512Bw = 1 << 30;  // leaf 7, b
  constexpr unsigned kAvx512Vnni = 1 << 11;                                    // leaf 7, c
  if (Leaf(0).a < 7 || !has(Leaf(1).c, kFma | kXgetbv | kAvx)) return;
  const Leaf seven(7);
  unsigned saved, unused;  // the registers that the system keeps for each thread
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  constexpr unsigned k256Bits = 0x06, k512Bits = 0xe6;
  if (!has(saved, k256Bits) || !has(seven.b, kAvx2)) return;

  if (has(saved, k512Bits) && has(seven.b, kAvx512F | kAvx512Bw)) {
    if (has(seven.c, kAvx512Vnni)) found.emplace_back("avx512-vnni", &avx512vnni::kernels);
    found.emplace_back("avx512", &avx512::kernels);
  }
#if defined(EDGEVID_HAS_avxvnni)
  constexpr unsigned kAvxVnni = 1 << 4;
  if (seven.a >= 1 && has(Leaf(7, 1).a, kAvxVnni)) found.emplace_back("avx2-vnni", &avxvnni::kernels);
#endif
  found.emplace_back("avx2", &avx2::kernels);
}
#endif

Choices detect() {
  Choices found;
#if defined(__x86_64__)
  add_avx(found);
  found.emplace_back("sse2", &baseline::kernels);
#elif defined(__aarch64__)
#if defined(EDGEVID_HAS_dotprod)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon-dotprod", &dotprod::kernels);
#endif
  found.emplace_back("neon", &baseline::kernels);
#else
  found.emplace_back("generic", &baseline::kernels);
#endif
  found.emplace_back("generic16", &wide::kernels);
  return found;
}

const Choices& choices() {
  static const Choices found = detect();
  return found;
}
}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& choice : choices()) names.push_back(choice.first);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const auto& choice : choices())
    if (name.empty() || name == choice.first) return *choice.second;
  throw std::invalid_argument("this processor has no instruction set named " + name);
}
}  // namespace edgevid
