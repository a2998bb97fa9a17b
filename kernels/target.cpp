// All kernels for one instruction set. CMakeLists.txt compiles this file once for each.
//
// Everything is in an unnamed namespace and uses no inline function of the standard library: the
// linker would keep one copy of such a function, perhaps the one built for AVX-512.
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif
#include <utility>

#include "kernels.h"

namespace edgevid::EDGEVID_ISA {
namespace {
#include "simd.h"
//
#include "blocks.h"
#include "linear.h"
#include "pairs.h"
//
#include "backbone.h"
//
#include "attention.h"
#include "compare.h"
#include "encoder.h"
#include "preprocess.h"
#include "relation.h"
}  // namespace

extern const Kernels kernels{W,
                             preprocess,
                             relation_project,
                             relation_predict,
                             encoder_project,
                             encoder_predict,
                             {pack_weights, pack_pairs, sizeof(Term), frame_terms, run_step, centre_padding, read_tensor, compare}};
}  // namespace edgevid::EDGEVID_ISA
