#include "reference/reference.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "kernels/variants.h"

namespace keel::reference {

void run(std::string_view name, const Params& p) {
  // clang-format off
  static const std::map<std::string_view, void (*)(const Params&), std::less<>> kTwins = {
      {"statistics", gather_statistics}, {"pack", pack_tiles}, {"pack_precise", pack_tiles}, {"summarise", summarise},
      {"covariance", gather_covariances}, {"basis", find_bases}, {"project", project}, {"halve", halve},
      {"subtree", halve_subtrees}, {"draw", draw_pilots}, {"average", average_queries}, {"rank", rank_tiles},
      {"pilot", run_pilot}, {"ladder", climb_ladders}, {"cut", choose_cuts}, {"select", select_tiles},
      {"block_mask", make_block_mask}, {"merge", merge}, {"pack_short", pack_tiles}, {"list_tiles", list_tiles},
      {"moments", gather_moments}, {"term", make_terms}};
  // clang-format on
  if (std::ranges::count(kVariants, name, &NamedVariant::name) > 0) return attend(p);
  const std::string size = std::to_string(p.padded_dim);
  const auto twin = kTwins.find(name.substr(0, name.size() - (name.ends_with(size) ? size.size() + 1 : 0)));
  if (twin == kTwins.end()) throw std::invalid_argument("the CPU reference has no kernel " + std::string(name));
  twin->second(p);
}

}  // namespace keel::reference
