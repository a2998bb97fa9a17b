// What the bindings hand to the kernels. The bindings own all memory and check every shape and
// index, so kernels neither allocate nor fail.
#pragma once

#include <cstddef>
#include <cstdint>

#include "steps.h"

namespace edgevid {

// Rows of floats are padded to this many, a multiple of every kernel's step.
constexpr int kRowAlign = 32;
// Rows that the dense product computes together; its buffers hold a multiple of this.
constexpr int kRowTile = 5;
constexpr int kMaxLanes = 16;

constexpr int round_up(int n, int step) { return (n + step - 1) / step * step; }

// A resampling filter on one axis: output i is the sum over j of
// weights[i * width + j] * source[first[i] + j].
struct Taps {
  int count, width;
  int low, high;  // the source indices read: [low, high)
  const int32_t* first;
  const float* weights;
};

// Channels that are interleaved in memory, and so are filtered down the picture together.
struct PlaneGroup {
  const uint8_t* data;  // the lowest byte read of source row 0
  ptrdiff_t row_stride, pixel_stride;
  int span;  // bytes read of each row
  Taps rows, columns;
  int count;
  int channel[4];
  ptrdiff_t offset[4];  // of each channel's column 0, from `data`
};

struct PreprocessJob {
  const PlaneGroup* groups;
  int group_count, channels;
  const float* colour;  // [3, 4] affine map applied to three channels, or null
  const float *scale, *shift;  // [channels]
  float* out;
  bool transposed;  // the groups' rows are the output's columns
  int max_span;
  float* scratch;  // lanes * (2 * round_up(max_span) + channels * round_up(columns))
};

// [rows, columns] with columns padded to kRowAlign. With `half`, each run of 32 columns is 16
// words of two bfloat16: column i in the low half of word i, column 16 + i in the high half.
struct RowMatrix {
  const float* data;
  int rows, columns;
  bool half;
};

struct RelationScale {
  int size, count;         // frames in a tuple; tuples
  int block;               // index of its first (scale, position) block
  const int32_t* tuples;   // [count, size]
  const int32_t* shared;   // [count] leading frames in common with the tuple before
};

struct Relation {
  int frames, centred, hidden, blocks, scale_count;  // `hidden` is padded
  const RelationScale* scales;
  RowMatrix first, last;    // [width, blocks * hidden], [scale_count * hidden, classes]
  const float* first_bias;  // [scale_count, hidden]
  const float* last_bias;   // [classes]
};

// [columns / panel, rows, panel] with panel = 2 * lanes, and the bias that goes with it.
struct Dense {
  const float *data, *bias;
  int rows, columns;
};

struct EncoderLayer {
  Dense qkv, mix, expand, reduce;
  const float *gain1, *shift1, *gain2, *shift2;
};

struct Encoder {
  int frames, width, heads, centred, layer_count;
  const EncoderLayer* layers;
  RowMatrix frame_qkv;        // the first layer's [width, 3 * width]
  const float* positions;     // [frames, width], padded
  const float* position_qkv;  // [frames, 3 * width], padded; includes the bias
  RowMatrix classifier;
  const float* classifier_bias;
};

struct Kernels {
  int lanes;
  void (*preprocess)(const PreprocessJob&);
  void (*relation_project)(const Relation&, const float* embedding, float* slot);
  void (*relation_predict)(const Relation&, const float* const* window, float* scratch, float* out);
  void (*encoder_project)(const Encoder&, const float* embedding, float* slot);
  void (*encoder_predict)(const Encoder&, const float* const* window, float* scratch, float* out);
  BackboneKernels backbone;
};

}  // namespace edgevid
