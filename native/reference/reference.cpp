#include "reference/reference.h"

namespace keel::reference {

void run(std::string_view symbol, const Params& p) {
  if (symbol.starts_with("keel_statistics")) {
    gather_statistics(p);
  } else if (symbol.starts_with("keel_pack")) {
    pack_tiles(p);
  } else if (symbol == "keel_cover") {
    cover_mask(p);
  } else if (symbol == "keel_merge") {
    merge(p);
  } else {
    attend(p);
  }
}

}  // namespace keel::reference
