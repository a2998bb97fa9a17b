#include "binding.h"

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", &edgevid::instruction_sets);
  edgevid::bind_preprocess(module);
  edgevid::bind_heads(module);
  edgevid::bind_backbone(module);
}
