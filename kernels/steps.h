// One step of an int8 backbone, as bind_backbone.cpp hands it to the kernels.
//
// Channels come in blocks of 64. Each block of each pixel has a scale of its own, and so has each
// block of each output's weights. Scales are set so that either half of a block has a length of at
// most 255 (activations) or 128 (weights). By Cauchy-Schwarz, its 32 products then add up within 16
// bits, which saves one of the two multiplies that int8 costs on x86 without VNNI.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgevid {

constexpr int kBlock = 64;
constexpr int kPixelTile = 6;  // pixels computed together
constexpr int kBatch = 4 * kPixelTile;  // pixels rounded and written together
// 32-bit words that one output's block of weights is packed into: a starting sum, 16 of weights,
// and the block's scale.
constexpr int kPackedWords = 18;
constexpr int kFrameLevels = 8191;  // either side of zero, as the first layer reads a frame
constexpr int kCell = 8;  // the side of the squares in which two pictures are compared

enum class Kind { kUnsigned, kSigned, kFloat };
enum class Op { kPatches, kProduct, kMaximum, kNorm, kAttention, kAverage, kEmbedding };
enum class Activation { kNone, kRelu, kGelu };

// [pixels + 1, blocks]. The last pixel stands for padding: it holds zero, and never changes.
struct Tensor {
  uint8_t* data;     // 64 floats a block, or 16 words: byte j of word i is channel 16 j + i
  float* scales;     // unused with floats
  uint8_t* changed;  // [pixels + 1] whether this frame has written the pixel
  int pixels, blocks;
  Kind kind;
};

struct Step {
  Op op;
  Activation activation;
  Tensor source, target;
  Tensor other;  // added before the activation, if it has data; for attention, keys then values
  const void* frame;     // for kPatches, in place of `source`: as `frame_terms` leaves it
  float frame_scale;
  const int32_t* reads;  // [target pixels, taps] source pixels; for kPatches, where a patch starts
  const int32_t* patch;  // [taps] for kPatches: its pairs of values, from its start
  int taps;
  const void *weights, *next_weights;  // the next step's are only fetched into the cache
  const float *gain, *bias;  // [channels]
  const float* centre;       // null, or [channels] that the target is stored less
  int bias_stride;           // not zero where each pixel has a bias of its own
  float epsilon;
  bool sparse;  // the source is unsigned, and most of its words are zero
  float tolerance;  // a block that would change by less than this share of its length is left alone
};

struct Comparison {
  const float *frame, *before;  // [channels, height, width]
  int channels, height, width;
  float *peaks, *means;  // [cells] the largest change of a pixel, and of a channel's mean
  float* scratch;        // 2 * width
};

struct BackboneKernels {
  // weights [outputs, blocks, 64] and scales [outputs, blocks] of 0 to 32767, for a `source` kind.
  void (*pack)(const int8_t* weights, const int16_t* scales, int outputs, int blocks, Kind source,
               int32_t* packed);
  // These two are in pairs.h.
  void (*pack_pairs)(const float* weights, int count, int columns, void* packed);
  size_t term_bytes;
  float (*frame_terms)(const float* values, int count, void* terms);
  // One block of channels of some of the target's pixels; for kNorm, all their blocks.
  void (*run)(const Step&, const int32_t* pixels, int count, int block, float* scratch);
  void (*centre_padding)(const Step&);
  void (*read)(const Tensor&, float* out);
  void (*compare)(const Comparison&);
};

}  // namespace edgevid
