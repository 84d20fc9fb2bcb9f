// The kernels' arithmetic in plain C++. Each launch has a twin here that takes the same parameters and fills the same
// parts of scratch, though inside a tile it keeps K and V in plain row order.
#pragma once

#include <string_view>

#include "kernels/layout.h"

namespace keel::reference {

// Does what a launch of the kernel "keel_" + `name` does, on host memory.
void run(std::string_view name, const Params& p);

void gather_statistics(const Params& p);
void pack_tiles(const Params& p);
void cover_mask(const Params& p);
void attend(const Params& p);
void merge(const Params& p);

}  // namespace keel::reference
