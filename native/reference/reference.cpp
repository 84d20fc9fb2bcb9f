#include "reference/reference.h"

namespace keel::reference {

void run(std::string_view name, const Params& p) {
  if (name.starts_with("statistics")) {
    gather_statistics(p);
  } else if (name.starts_with("pack")) {
    pack_tiles(p);
  } else if (name == "cover") {
    cover_mask(p);
  } else if (name == "merge") {
    merge(p);
  } else {
    attend(p);
  }
}

}  // namespace keel::reference
