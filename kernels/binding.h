// What the binding's files share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <new>
#include <string>
#include <vector>

#include "dispatch.h"

namespace edgevid {
namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
// Written in place, so bound with noconvert(): a converted copy would lose the result.
using OutArray = py::array_t<float, py::array::c_style>;

template <class T>
struct CacheAligned {
  using value_type = T;
  CacheAligned() = default;
  template <class U>
  CacheAligned(const CacheAligned<U>&) {}
  T* allocate(size_t n) { return (T*)::operator new(n * sizeof(T), std::align_val_t{64}); }
  void deallocate(T* p, size_t) { ::operator delete(p, std::align_val_t{64}); }
  bool operator==(const CacheAligned&) const { return true; }
  bool operator!=(const CacheAligned&) const { return false; }
};
using Floats = std::vector<float, CacheAligned<float>>;

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Working memory of the calling thread, so that one kernel object serves many threads.
inline float* scratch(size_t count) {
  thread_local Floats memory;
  if (memory.size() < count) memory.resize(count);
  return memory.data();
}

void bind_preprocess(py::module_&);
void bind_heads(py::module_&);
void bind_backbone(py::module_&);
}  // namespace edgevid
