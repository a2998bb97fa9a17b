// Checks a head's weights and packs them for its kernel. The names and shapes are those of
// `kernel_weights` in edgevid/models.
#include <algorithm>
#include <cstring>
#include <deque>

#include "binding.h"

namespace edgevid {
namespace {

int padded(int n) { return round_up(n, kRowAlign); }

// weights[name], which must have this shape; -1 stands for any size above zero.
template <class T = float>
Array<T> take(const py::dict& weights, const std::string& name, std::vector<int> shape) {
  if (!weights.contains(name)) throw py::value_error("the head has no weight named " + name);
  auto array = weights[name.c_str()].cast<Array<T>>();
  bool fits = size_t(array.ndim()) == shape.size() && array.size();
  for (size_t i = 0; fits && i < shape.size(); ++i) fits = shape[i] < 0 || shape[i] == array.shape(i);
  if (!fits) throw py::value_error("the head's weight " + name + " has the wrong shape");
  return array;
}

uint32_t to_bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What both heads do with a ring: an array of float32 [slots, slot_size] that the stream owns.
class Head {
 public:
  Head(const Head&) = delete;
  virtual ~Head() = default;
  int slot_size = 0;

  void project(OutArray ring, int slot, const Array<float>& embedding) const {
    require(embedding.size() == width_, "the embedding has the wrong width");
    float* row = ring.mutable_data() + offset(ring, slot);
    py::gil_scoped_release released;
    run_project(embedding.data(), row);
  }

  OutArray predict(const OutArray& ring, const std::vector<int>& window) const {
    require(int(window.size()) == frames_, "the window has the wrong number of frames");
    std::vector<const float*> rows;
    rows.reserve(frames_);
    for (int slot : window) rows.push_back(ring.data() + offset(ring, slot));
    OutArray logits(classes_);
    float* to = logits.mutable_data();
    {
      py::gil_scoped_release released;
      float* out = scratch(padded(classes_) + scratch_size_);
      run_predict(rows.data(), out + padded(classes_), out);
      std::copy_n(out, classes_, to);
    }
    return logits;
  }

 protected:
  explicit Head(const std::string& isa) : kernels_(kernels_for(isa)) {}
  virtual void run_project(const float* embedding, float* slot) const = 0;
  virtual void run_predict(const float* const* window, float* scratch, float* out) const = 0;

  float* allocate(size_t count) { return memory_.emplace_back(count).data(); }

  const float* pad_rows(const float* source, int rows, int columns) {
    float* out = allocate(size_t(rows) * padded(columns));
    for (int r = 0; r < rows; ++r)
      std::copy_n(source + size_t(r) * columns, columns, out + size_t(r) * padded(columns));
    return out;
  }

  // fill(r, row) writes the values of row r over zeros.
  template <class Fill>
  RowMatrix row_matrix(int rows, int columns, bool half, Fill fill) {
    columns = padded(columns);
    const size_t stride = half ? columns / 2 : columns;
    float* out = allocate(rows * stride);
    std::vector<float> row(columns);
    for (int r = 0; r < rows; ++r) {
      if (!half) {
        fill(r, out + r * stride);
        continue;
      }
      std::fill(row.begin(), row.end(), 0.f);
      fill(r, row.data());
      for (size_t i = 0; i < stride; ++i) {
        const size_t low = i / 16 * 32 + i % 16;
        const uint32_t pair = to_bfloat16(row[low]) | to_bfloat16(row[low + 16]) << 16;
        std::memcpy(out + r * stride + i, &pair, 4);
      }
    }
    return {out, rows, columns, half};
  }

  const Kernels& kernels_;
  int frames_ = 0, width_ = 0, classes_ = 0;
  size_t scratch_size_ = 0;

 private:
  size_t offset(const OutArray& ring, int slot) const {
    require(ring.ndim() == 2 && ring.shape(1) == slot_size, "the ring is [slots, slot_size]");
    require(slot >= 0 && slot < ring.shape(0), "a slot lies outside the ring");
    return size_t(slot) * slot_size;
  }
  std::deque<Floats> memory_;
};

class RelationHead : public Head {
 public:
  RelationHead(const py::dict& weights, int frames, int centred, bool half, const std::string& isa)
      : Head(isa) {
    auto first = take(weights, "first", {-1, -1, -1});
    const int blocks = first.shape(0), hidden = first.shape(2), H = padded(hidden);
    auto last = take(weights, "last", {-1, hidden, -1});
    const int S = last.shape(0);
    frames_ = frames, width_ = first.shape(1), classes_ = last.shape(2);
    require(centred >= 0 && centred <= width_, "more centred channels than channels");

    int block = 0;
    for (int s = 0; s < S; ++s) {
      scales_.push_back(read_scale(take<int32_t>(weights, "tuples." + std::to_string(s), {-1, -1}), block));
      block += scales_.back().size;
    }
    require(block == blocks, "the tuples do not match the first layer");

    RowMatrix packed_first = row_matrix(width_, blocks * H, half, [&](int d, float* row) {
      for (int b = 0; b < blocks; ++b) std::copy_n(first.data(b, d, 0), hidden, row + b * H);
    });
    RowMatrix packed_last = row_matrix(S * H, classes_, half, [&](int r, float* row) {
      if (r % H < hidden) std::copy_n(last.data(r / H, r % H, 0), classes_, row);
    });
    head_ = {frames, centred, H, blocks, S, scales_.data(), packed_first, packed_last,
             pad_rows(take(weights, "first_bias", {S, hidden}).data(), S, hidden),
             pad_rows(take(weights, "last_bias", {classes_}).data(), 1, classes_)};
    slot_size = (blocks + S) * H;
    scratch_size_ = size_t(frames + S) * H;
  }

 private:
  RelationScale read_scale(const Array<int32_t>& array, int block) {
    const int count = array.shape(0), size = array.shape(1);
    auto& tuples = indices_.emplace_back(array.data(), array.data() + array.size());
    require(size <= frames_, "a tuple is longer than the window");
    for (int32_t frame : tuples) require(frame >= 0 && frame < frames_, "a tuple leaves the window");
    auto& shared = indices_.emplace_back(count);
    for (int i = 1; i < count; ++i) {
      const int32_t* tuple = &tuples[i * size];
      shared[i] = std::mismatch(tuple, tuple + size - 1, tuple - size).first - tuple;
    }
    return {size, count, block, tuples.data(), shared.data()};
  }
  void run_project(const float* embedding, float* slot) const override {
    kernels_.relation_project(head_, embedding, slot);
  }
  void run_predict(const float* const* window, float* scratch, float* out) const override {
    kernels_.relation_predict(head_, window, scratch, out);
  }
  std::deque<std::vector<int32_t>> indices_;
  std::vector<RelationScale> scales_;
  Relation head_;
};

class EncoderHead : public Head {
 public:
  EncoderHead(const py::dict& weights, int heads, int centred, bool half, const std::string& isa)
      : Head(isa) {
    auto positions = take(weights, "positions", {-1, -1});
    const int T = frames_ = positions.shape(0), D = width_ = positions.shape(1);
    auto expand = take(weights, "expand", {-1, D, -1});
    const int L = expand.shape(0), F = expand.shape(2);
    require(heads > 0 && D % heads == 0, "the width is not a multiple of the heads");
    require(centred >= 0 && centred <= D, "more centred channels than channels");

    for (int l = 0; l < L; ++l) {
      auto vector = [&](const std::string& name, int size) {
        return pad_rows(take(weights, name, {L, size}).data(l, 0), 1, size);
      };
      auto dense = [&](const std::string& name, int rows, int columns) {
        return Dense{panels(take(weights, name, {L, rows, columns}).data(l, 0, 0), rows, columns),
                     vector(name + "_bias", columns), rows, padded(columns)};
      };
      layers_.push_back({l ? dense("qkv", D, 3 * D) : Dense{}, dense("mix", D, D),
                         dense("expand", D, F), dense("reduce", F, D), vector("gain1", D),
                         vector("shift1", D), vector("gain2", D), vector("shift2", D)});
    }
    auto qkv = take(weights, "qkv", {L, D, 3 * D});
    auto classifier = take(weights, "classifier", {D, -1});
    classes_ = classifier.shape(1);
    auto rows_of = [&](const float* data, int columns) {
      return row_matrix(D, columns, half, [&](int r, float* row) {
        std::copy_n(data + size_t(r) * columns, columns, row);
      });
    };
    head_ = {T, D, heads, centred, L, layers_.data(), rows_of(qkv.data(), 3 * D),
             pad_rows(positions.data(), T, D),
             pad_rows(take(weights, "position_qkv", {T, 3 * D}).data(), T, 3 * D),
             rows_of(classifier.data(), classes_),
             pad_rows(take(weights, "classifier_bias", {classes_}).data(), 1, classes_)};
    const int R = round_up(T, kRowTile), row = padded(D) + padded(3 * D);
    slot_size = row + padded(3 * D);
    scratch_size_ = size_t(R) * (row + padded(F)) + padded(D) * round_up(R, kMaxLanes) +
                    T * kMaxLanes + row;
  }

 private:
  const float* panels(const float* source, int rows, int columns) {
    const int panel = 2 * kernels_.lanes;
    float* out = allocate(size_t(rows) * padded(columns));
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < columns; ++c)
        out[(size_t(c / panel) * rows + r) * panel + c % panel] = source[size_t(r) * columns + c];
    return out;
  }
  void run_project(const float* embedding, float* slot) const override {
    kernels_.encoder_project(head_, embedding, slot);
  }
  void run_predict(const float* const* window, float* scratch, float* out) const override {
    kernels_.encoder_predict(head_, window, scratch, out);
  }
  std::vector<EncoderLayer> layers_;
  Encoder head_;
};
}  // namespace

void bind_heads(py::module_& module) {
  using namespace py::literals;
  py::class_<Head>(module, "Head")
      .def_readonly("slot_size", &Head::slot_size)
      .def("project", &Head::project, "ring"_a.noconvert(), "slot"_a, "embedding"_a)
      .def("predict", &Head::predict, "ring"_a.noconvert(), "window"_a);
  py::class_<RelationHead, Head>(module, "RelationHead")
      .def(py::init<const py::dict&, int, int, bool, const std::string&>(), "weights"_a, "frames"_a,
           "centred"_a, "half"_a, "isa"_a = "");
  py::class_<EncoderHead, Head>(module, "EncoderHead")
      .def(py::init<const py::dict&, int, int, bool, const std::string&>(), "weights"_a, "heads"_a,
           "centred"_a, "half"_a, "isa"_a = "");
}
}  // namespace edgevid
