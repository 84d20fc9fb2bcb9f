// What a piece of work left on disk, put together from its marker and its record. Either may be damaged.
#pragma once

#include <set>
#include <string>

#include "safety/json.h"
#include "safety/store.h"

namespace keel::safety {

// Where in a render something happened.
struct Location {
  std::string node;
  bool observed = false;  // Whether any of that node's attention had passed through Keel.
};

struct PostMortem {
  PostMortem(Store& store, const std::string& id);

  // Whether the machine has started again since. False if that cannot be told.
  [[nodiscard]] bool rebooted() const;

  Json header;  // Only the id, if neither file can be trusted for more.
  bool known = false;
  bool marker_damaged = false;
  double time = 0;  // The process's last sign of life.
  Location location;
  bool benign = false;           // The record says that the process merely died.
  std::set<double> lost;         // The devices that the record shows to be lost,
  std::set<double> unanswering;  // and those that had stopped answering when it ends.
};

}  // namespace keel::safety
