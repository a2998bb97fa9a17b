// Turns numpy views of any strides into the preprocessing kernel's plane groups.
#include <algorithm>
#include <cstdlib>
#include <optional>

#include "binding.h"

namespace edgevid {
namespace {

class Filter {
 public:
  Filter(const Array<int32_t>& first, const Array<float>& weights)
      : first_(first.data(), first.data() + first.size()),
        weights_(weights.data(), weights.data() + weights.size()) {
    require(weights.ndim() == 2 && weights.size() && weights.shape(0) == first.size(),
            "a filter needs a row of weights for each output");
    width_ = weights.shape(1);
    low_ = *std::min_element(first_.begin(), first_.end());
    high_ = *std::max_element(first_.begin(), first_.end()) + width_;
    require(low_ >= 0, "a filter starts before the picture");
  }
  Taps taps() const {
    return {int(first_.size()), width_, low_, high_, first_.data(), weights_.data()};
  }

 private:
  std::vector<int32_t> first_;
  std::vector<float> weights_;
  int width_, low_, high_;
};

using Plane = py::array_t<uint8_t, 0>;

// Joins `plane`, a group of one channel, to `group` if their bytes lie within one pixel.
// Until `measure` has run, `data` is channel 0's origin and the offsets count from it.
bool join(PlaneGroup& group, const PlaneGroup& plane) {
  const ptrdiff_t offset = intptr_t(plane.data) - intptr_t(group.data);
  if (group.count == 4 || group.row_stride != plane.row_stride ||
      group.pixel_stride != plane.pixel_stride || group.rows.first != plane.rows.first ||
      group.columns.first != plane.columns.first ||
      std::abs(offset) >= std::max<ptrdiff_t>(std::abs(group.pixel_stride), 1))
    return false;
  group.channel[group.count] = plane.channel[0];
  group.offset[group.count++] = offset;
  return true;
}

// Finds the bytes of a row that the crop needs, and moves `data` to the lowest.
void measure(PlaneGroup& group) {
  const ptrdiff_t a = group.columns.low * group.pixel_stride;
  const ptrdiff_t b = (group.columns.high - 1) * group.pixel_stride;
  const auto [least, most] = std::minmax_element(group.offset, group.offset + group.count);
  const ptrdiff_t low = std::min(a, b) + *least, high = std::max(a, b) + *most;
  require(high - low < (1 << 22), "the pixels of a row lie too far apart");
  group.data += low;
  group.span = int(high - low + 1);
  for (int c = 0; c < group.count; ++c) group.offset[c] -= low;
}

void preprocess(const std::vector<Plane>& planes, const std::vector<const Filter*>& down,
                const std::vector<const Filter*>& across, const std::optional<Array<float>>& colour,
                const Array<float>& scale, const Array<float>& shift, OutArray out,
                const std::string& isa) {
  const Kernels& kernels = kernels_for(isa);
  const int channels = planes.size();
  require(channels && down.size() == planes.size() && across.size() == planes.size() &&
              scale.size() == channels && shift.size() == channels && out.ndim() == 3 &&
              out.shape(0) == channels,
          "each plane needs two filters, a scale, a shift and an output channel");
  require(!colour || (channels == 3 && colour->size() == 12), "colour is [3, 4], for three planes");
  for (int c = 0; c < channels; ++c) {
    require(planes[c].ndim() == 2 && down[c] && across[c], "a plane has two axes and two filters");
    const Taps y = down[c]->taps(), x = across[c]->taps();
    require(y.high <= planes[c].shape(0) && x.high <= planes[c].shape(1) &&
                y.count == out.shape(1) && x.count == out.shape(2),
            "a filter does not fit its plane or the output");
  }

  // A rotated view is read along its memory and written transposed.
  const bool transposed = std::abs(planes[0].strides(1)) > std::abs(planes[0].strides(0));
  std::vector<PlaneGroup> groups;
  for (int c = 0; c < channels; ++c) {
    const Plane& view = planes[c];
    PlaneGroup plane{view.data(), view.strides(transposed), view.strides(!transposed), 0,
                     down[c]->taps(), across[c]->taps(), 1, {c}, {0}};
    if (transposed) std::swap(plane.rows, plane.columns);
    if (std::none_of(groups.begin(), groups.end(), [&](PlaneGroup& g) { return join(g, plane); }))
      groups.push_back(plane);
  }
  int span = 0;
  for (PlaneGroup& group : groups) {
    measure(group);
    span = std::max(span, group.span);
  }
  const size_t floats = 2 * round_up(span, kMaxLanes) +
                        channels * round_up(groups[0].columns.count, kMaxLanes);
  PreprocessJob job{groups.data(), int(groups.size()), channels, colour ? colour->data() : nullptr,
                    scale.data(), shift.data(), out.mutable_data(), transposed, span,
                    scratch(floats * kernels.lanes)};
  py::gil_scoped_release released;
  kernels.preprocess(job);
}
}  // namespace

void bind_preprocess(py::module_& module) {
  using namespace py::literals;
  py::class_<Filter>(module, "Filter")
      .def(py::init<const Array<int32_t>&, const Array<float>&>(), "first"_a, "weights"_a);
  module.def("preprocess", &preprocess, "planes"_a.noconvert(), "down"_a, "across"_a, "colour"_a,
             "scale"_a, "shift"_a, "out"_a.noconvert(), "isa"_a = "");
}
}  // namespace edgevid
