// Checks an int8 backbone's steps, and runs them on the pixels that a frame has changed.
// edgevid/kernels/backbone.py makes the tables. A whole frame is one call, so the GIL is let go once.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <optional>

#include "binding.h"
#include "workers.h"

namespace edgevid {
namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Table = std::vector<int32_t>;
constexpr int kPixelsAPart = 40 * kPixelTile;
constexpr double kWorthSharing = 4e6;  // multiply-adds: less is over before a thread has woken

template <class Enum>
Enum named(const std::string& name, std::vector<std::string> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("the backbone has an unknown " + name);
  return Enum(found - names.begin());
}

Table table(const Array<int32_t>& array, py::ssize_t size, int limit) {
  Table values(array.data(), array.data() + array.size());
  require(size > 0 && array.size() == size, "a table of the backbone has the wrong size");
  for (int32_t value : values) require(value >= 0 && value < limit, "a table leaves its tensor");
  return values;
}

class Backbone {
 public:
  // The frame has `values` floats, and `cells` flags say where it changed.
  Backbone(int values, int cells, int threads, const std::string& isa)
      : kernels_(kernels_for(isa).backbone), values_(values), cells_(cells), workers_(threads) {}
  size_t memory_size = 0;

  void add_tensor(int pixels, int channels, const std::string& kind) {
    require(pixels > 0 && channels > 0 && channels % kBlock == 0 && int64_t(pixels) * channels < 1 << 29,
            "a tensor of the backbone has an impossible size");
    Place place{{nullptr, nullptr, nullptr, pixels, channels / kBlock,
                 named<Kind>(kind, {"unsigned", "signed", "float"})}, 0, 0, 0};
    const size_t blocks = size_t(pixels + 1) * place.shape.blocks;
    const bool floats = place.shape.kind == Kind::kFloat;
    place.data = reserve(blocks * kBlock * (floats ? 4 : 1));
    place.scales = reserve(floats ? 0 : 4 * blocks);
    place.changed = reserve(pixels + 1);
    places_.push_back(place);
  }

  // `order` lists the target's pixels that are needed. `arrays` are named in docs/bundle.md, but
  // for the tables: `reads`, and a first layer's `starts` and `patch`.
  void add_step(const std::string& op, const std::string& activation, int source, int other,
                int target, const Array<int32_t>& order, const py::dict& arrays, float epsilon,
                bool settles, bool sparse) {
    Layer layer;
    Step& step = layer.step;
    step.op = named<Op>(op, {"patches", "product", "maximum", "norm", "attention", "average", "embedding"});
    step.activation = named<Activation>(activation, {"none", "relu", "gelu"});
    step.epsilon = epsilon;
    const bool first = step.op == Op::kPatches;
    require(first == (source < 0) && source != target, "a step has the wrong source");
    const Tensor out = shape(target), in = first ? Tensor{} : shape(source);
    const int channels = out.blocks * kBlock;
    layer.source = source, layer.other = other, layer.target = target, layer.settles = settles;
    layer.order = table(order, order.size(), out.pixels);
    const auto reads = arrays["reads"].cast<Array<int32_t>>();
    layer.taps = step.taps = int(reads.size() / out.pixels);
    layer.reads = table(reads, py::ssize_t(layer.taps) * out.pixels, first ? cells_ : in.pixels + 1);
    const auto floats = [&](const char* name, size_t size) {
      const auto array = arrays[name].cast<Array<float>>();
      require(size_t(array.size()) == size, "a weight of the backbone has the wrong size");
      return Floats(array.data(), array.data() + size);
    };
    const bool same_size = in.pixels == out.pixels && in.blocks == out.blocks;
    if (other >= 0 && step.op != Op::kAttention)
      require(shape(other).pixels == out.pixels && shape(other).blocks == out.blocks,
              "a skip connection does not fit");

    if (arrays.contains("centre")) layer.centre = floats("centre", channels);

    size_t needed = kBlock;
    if (first) {
      const auto patch = arrays["patch"].cast<Array<int32_t>>();
      const Table values = table(patch, patch.size(), values_);
      const int reach = *std::max_element(values.begin(), values.end());
      layer.starts = table(arrays["starts"].cast<Array<int32_t>>(), out.pixels, values_ - reach);
      pack_patches(layer, floats("weights", channels * values.size()), values, channels);
      step.bias_stride = arrays["bias"].cast<py::array>().ndim() == 2 ? channels : 0;
      layer.bias = floats("bias", step.bias_stride ? size_t(out.pixels) * channels : channels);
      layer.cost = double(channels) * values.size();
    } else if (step.op == Op::kProduct) {
      require(in.kind != Kind::kFloat, "a product reads floats");
      step.sparse = sparse && in.kind == Kind::kUnsigned;
      const size_t blocks = size_t(step.taps) * in.blocks;
      pack(layer, arrays["weights"].cast<Array<int8_t>>(), floats("steps", channels * blocks),
           channels, int(blocks), in.kind);
      layer.bias = floats("bias", channels);
      layer.cost = double(channels) * blocks * kBlock;
    } else if (step.op == Op::kMaximum) {
      require(in.blocks == out.blocks, "a pooling does not fit");
    } else if (step.op == Op::kNorm) {
      require(in.kind == Kind::kFloat && same_size, "a layer norm does not fit");
      layer.gain = floats("gain", channels), layer.bias = floats("bias", channels);
    } else if (step.op == Op::kAverage) {
      require(in.blocks == out.blocks, "an average does not fit");
      layer.weights = floats("weights", size_t(out.pixels) * in.pixels);
    } else if (step.op == Op::kEmbedding) {
      require(in.kind == Kind::kFloat && out.pixels == 1 && order.size() == 1, "an embedding does not fit");
      layer.weights = floats("weights", size_t(channels) * in.pixels * in.blocks * kBlock);
      layer.gain.assign(channels, 1.f), layer.bias = floats("bias", channels);
      layer.settles = false;
    } else {
      require(same_size && shape(other).pixels == out.pixels && shape(other).blocks == 2 * in.blocks &&
                  in.kind != Kind::kFloat && shape(other).kind != Kind::kFloat,
              "an attention does not fit");
      layer.cost = 2. * channels * out.pixels;
      needed = size_t(2 * kBlock + 2 + 2 * kPixelTile) * round_up(out.pixels, kBlock);
    }
    scratch_size_ = std::max(scratch_size_, needed);
    full_cost_ += layer.cost * layer.order.size();
    if (!layers_.empty()) layers_.back().step.next_weights = layer.weights.data();
    layers_.push_back(std::move(layer));
  }

  // Brings `memory`, zeros at first, up to date with the frame. Returns the share of a whole
  // frame's multiply-adds that this took.
  double run(Bytes memory, const Array<float>& frame, const Bytes& changed, float tolerance,
             bool together) {
    require(frame.size() == values_ && changed.size() == cells_, "the frame has the wrong size");
    uint8_t* base = start_of(memory);
    py::gil_scoped_release released;
    thread_local Floats terms;
    terms.resize(values_ + 2 * kMaxLanes);
    const float frame_scale = kernels_.frame_terms(frame.data(), values_, terms.data());
    Table some;
    double cost = 0;
    for (const Layer& layer : layers_) {
      Step step = layer.step;
      const bool first = layer.source < 0;
      if (!first) step.source = tensor(layer.source, base);
      if (layer.other >= 0) step.other = tensor(layer.other, base);
      step.target = tensor(layer.target, base);
      step.frame = terms.data(), step.frame_scale = frame_scale, step.patch = layer.patch.data();
      step.reads = first ? layer.starts.data() : layer.reads.data();
      step.weights = layer.weights.data(), step.gain = layer.gain.data(), step.bias = layer.bias.data();
      step.centre = layer.centre.empty() ? nullptr : layer.centre.data();
      if (step.centre) kernels_.centre_padding(step);
      step.tolerance = layer.settles ? tolerance : 0;

      const uint8_t* before = first ? changed.data() : step.source.changed;
      const bool skips = step.other.data && step.op != Op::kAttention;
      const bool all = !std::memchr(before, 0, first ? cells_ : step.source.pixels);
      if (!all) {
        some.clear();
        for (int32_t pixel : layer.order) {
          uint8_t due = skips ? step.other.changed[pixel] : 0;
          const int32_t* reads = &layer.reads[size_t(pixel) * layer.taps];
          for (int tap = 0; tap < layer.taps; ++tap) due |= before[reads[tap]];
          if (due) some.push_back(pixel);
        }
      }
      const Table& pixels = all ? layer.order : some;
      std::memset(step.target.changed, 0, step.target.pixels);
      const double work = layer.cost * pixels.size();
      compute(step, pixels, together && work > kWorthSharing);
      cost += work;
    }
    return cost / full_cost_;
  }

  OutArray read(Bytes memory, int index) const {
    const Tensor from = tensor(index, start_of(memory));
    OutArray out({from.pixels, from.blocks * kBlock});
    kernels_.read(from, out.mutable_data());
    return out;
  }

  double multiply_adds() const { return full_cost_; }

 private:
  struct Place {
    Tensor shape;
    size_t data, scales, changed;
  };
  struct Layer {
    Step step{};
    int source, other, target, taps;
    bool settles;
    double cost = 0;  // multiply-adds a pixel
    Table order, reads, starts, patch;
    Floats weights, gain, bias, centre;
  };

  // Values that are neighbours in the frame make a pair; one with none gets a weight of zero beside
  // it. Each output's weights get as many levels as its sum has room for.
  void pack_patches(Layer& layer, const Floats& weights, const Table& values, int outputs) const {
    std::vector<size_t> rows;
    for (size_t k = 0; k < values.size(); ++k) {
      const bool second = k && rows.back() % 2 == 0 && values[k] == values[k - 1] + 1;
      if (!second) layer.patch.push_back(values[k]);
      rows.push_back(2 * (layer.patch.size() - 1) + second);
    }
    const int pairs = layer.step.taps = int(layer.patch.size());
    Floats levels(size_t(2) * pairs * outputs);
    for (int c = 0; c < outputs; ++c) {
      const auto at = [&](size_t k) { return weights[(c / kBlock * rows.size() + k) * kBlock + c % kBlock]; };
      float peak = 1e-30f, total = 0;
      for (size_t k = 0; k < rows.size(); ++k) peak = std::max(peak, std::abs(at(k))), total += std::abs(at(k));
      const float room = float(INT32_MAX / kFrameLevels) - rows.size();
      require(std::isfinite(total) && room > rows.size(), "the first layer's weights are impossible");
      layer.gain.push_back(std::max(peak / 32767, total / room));
      for (size_t k = 0; k < rows.size(); ++k) levels[rows[k] * outputs + c] = at(k) / layer.gain[c];
    }
    layer.weights.resize(levels.size() * kernels_.term_bytes / sizeof(float));
    kernels_.pack_pairs(levels.data(), pairs, outputs, layer.weights.data());
  }

  // A block's step becomes a 15-bit share of the output's largest, which is the output's gain.
  void pack(Layer& layer, const Array<int8_t>& weights, const Floats& steps, int outputs, int blocks,
            Kind source) const {
    require(size_t(weights.size()) == steps.size() * kBlock, "the weights do not fit their steps");
    // Signed values are stored plus 128, so their bytes can be long, and one pair must not saturate.
    const int limit = source == Kind::kSigned ? 64 : 127;
    for (const int8_t* half = weights.data(); half < weights.data() + weights.size(); half += 32) {
      int squares = 0, peak = 0;
      for (int i = 0; i < 32; ++i) squares += half[i] * half[i], peak = std::max(peak, std::abs(half[i]));
      require(squares <= 128 * 128 && peak <= limit, "the weights would overflow 16-bit sums");
    }
    std::vector<int16_t> scales(steps.size());
    for (size_t first = 0; first < steps.size(); first += blocks) {
      const float largest = *std::max_element(&steps[first], &steps[first] + blocks);
      layer.gain.push_back(largest / 32767);
      for (size_t i = first; i < first + blocks; ++i) {
        require(steps[i] > 0 && std::isfinite(steps[i]), "a step of the weights is not positive");
        scales[i] = int16_t(steps[i] / largest * 32767 + 0.5f);
      }
    }
    layer.weights.resize(steps.size() * kPackedWords);
    kernels_.pack(weights.data(), scales.data(), outputs, blocks, source, (int32_t*)layer.weights.data());
  }

  // A part is one block of channels of a run of pixels, whose weights and sources stay in the cache.
  void compute(const Step& step, const Table& pixels, bool together) {
    const int count = int(pixels.size()), blocks = step.op == Op::kNorm ? 1 : step.target.blocks;
    if (!count) return;
    const int runs = (count + kPixelsAPart - 1) / kPixelsAPart;
    const int length = round_up((count + runs - 1) / runs, kPixelTile);
    workers_.run(runs * blocks, together, [&](int part) {
      const int first = part / blocks * length;
      kernels_.run(step, pixels.data() + first, std::min(length, count - first), part % blocks,
                   scratch(scratch_size_));
    });
  }

  size_t reserve(size_t bytes) {
    const size_t at = memory_size ? memory_size - 64 : 0;  // 64 are spare, to align the start
    memory_size = at + (bytes + 63) / 64 * 64 + 64;
    return at;
  }
  uint8_t* start_of(Bytes& memory) const {
    require(size_t(memory.size()) == memory_size, "the memory has the wrong size");
    return memory.mutable_data() + -uintptr_t(memory.data()) % 64;
  }
  const Tensor& shape(int index) const {
    require(index >= 0 && size_t(index) < places_.size(), "a step names a tensor that is not there");
    return places_[index].shape;
  }
  Tensor tensor(int index, uint8_t* base) const {
    Tensor t = shape(index);
    const Place& place = places_[index];
    t.data = base + place.data, t.scales = (float*)(base + place.scales), t.changed = base + place.changed;
    return t;
  }

  const BackboneKernels& kernels_;
  const int values_, cells_;
  Workers workers_;
  std::vector<Place> places_;
  std::deque<Layer> layers_;
  size_t scratch_size_ = 0;
  double full_cost_ = 0;
};

int cells_along(py::ssize_t side) { return int((side + kCell - 1) / kCell); }

// [2, rows, columns] of cells: the largest change of any pixel, and of any channel's mean.
OutArray compare(const Array<float>& frame, const Array<float>& before, const std::string& isa) {
  require(frame.ndim() == 3 && before.ndim() == 3 && std::equal(frame.shape(), frame.shape() + 3, before.shape()),
          "two pictures of one size are compared");
  OutArray out({2, cells_along(frame.shape(1)), cells_along(frame.shape(2))});
  kernels_for(isa).backbone.compare({frame.data(), before.data(), int(frame.shape(0)), int(frame.shape(1)),
                                     int(frame.shape(2)), out.mutable_data(), out.mutable_data() + out.size() / 2,
                                     scratch(2 * frame.shape(2))});
  return out;
}

void copy_cells(const Array<float>& frame, OutArray to, const Bytes& cells) {
  require(frame.ndim() == 3 && to.size() == frame.size(), "cells go between pictures of one size");
  const py::ssize_t height = frame.shape(1), width = frame.shape(2), across = cells_along(width);
  require(cells.size() == cells_along(height) * across, "each cell needs a flag");
  float* out = to.mutable_data();
  for (py::ssize_t row = 0; row < frame.shape(0) * height; ++row) {
    const uint8_t* flags = cells.data() + row % height / kCell * across;
    const float* from = frame.data() + row * width;
    py::ssize_t x = 0;
    for (; x + kCell <= width; x += kCell)
      if (flags[x / kCell]) std::memcpy(out + row * width + x, from + x, kCell * sizeof(float));
    if (x < width && flags[x / kCell]) std::copy(from + x, from + width, out + row * width + x);
  }
}
}  // namespace

void bind_backbone(py::module_& module) {
  using namespace py::literals;
  module.attr("CELL") = kCell;
  module.def("compare", &compare, "frame"_a, "before"_a, "isa"_a = "");
  module.def("copy_cells", &copy_cells, "frame"_a, "to"_a.noconvert(), "cells"_a);
  py::class_<Backbone>(module, "Backbone")
      .def(py::init<int, int, int, const std::string&>(), "values"_a, "cells"_a, "threads"_a, "isa"_a = "")
      .def_readonly("memory_size", &Backbone::memory_size)
      .def_property_readonly("multiply_adds", &Backbone::multiply_adds)
      .def("add_tensor", &Backbone::add_tensor, "pixels"_a, "channels"_a, "kind"_a)
      .def("add_step", &Backbone::add_step, "op"_a, "activation"_a, "source"_a, "other"_a, "target"_a,
           "order"_a, "arrays"_a, "epsilon"_a, "settles"_a, "sparse"_a = false)
      .def("run", &Backbone::run, "memory"_a.noconvert(), "frame"_a, "changed"_a, "tolerance"_a, "together"_a)
      .def("read", &Backbone::read, "memory"_a.noconvert(), "index"_a);
}
}  // namespace edgevid
