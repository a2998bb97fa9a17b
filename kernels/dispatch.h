// Picks the kernels for this processor at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace edgevid {
// Those that this processor runs, fastest first.
std::vector<std::string> instruction_sets();
// The kernels of one of them; of the fastest for an empty name.
const Kernels& kernels_for(const std::string& name);
}  // namespace edgevid
