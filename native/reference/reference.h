// The kernels' arithmetic in plain C++. Each launch has a twin here that takes the same parameters and fills the same
// parts of scratch, though inside a tile it keeps K and V in plain row order.
#pragma once

#include <string_view>

#include "kernels/layout.h"

namespace keel::reference {

// Does what a launch of the kernel "keel_" + `name` does, on host memory. Throws if there is none.
void run(std::string_view name, const Params& p);

void gather_statistics(const Params& p);
void pack_tiles(const Params& p);
void make_block_mask(const Params& p);
void list_tiles(const Params& p);
void attend(const Params& p);
void merge(const Params& p);

// A sparse call's stages.
void gather_covariances(const Params& p);
void find_bases(const Params& p);
void project(const Params& p);
void halve(const Params& p);
void halve_subtrees(const Params& p);
void draw_pilots(const Params& p);
void summarise(const Params& p);
void gather_moments(const Params& p);
void make_terms(const Params& p);
void average_queries(const Params& p);
void rank_tiles(const Params& p);
void run_pilot(const Params& p);
void climb_ladders(const Params& p);
void choose_cuts(const Params& p);
void select_tiles(const Params& p);

}  // namespace keel::reference
