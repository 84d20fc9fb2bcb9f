// What is known of each device without creating a context on it.
#pragma once

#include <string>
#include <vector>

#include "runtime/cuda/driver.h"
#include "safety/json.h"

namespace keel::safety {

struct Card {
  int index = 0;
  DeviceInfo info;
  std::vector<std::string> kernels;  // Those of Keel's that it can run.
  std::string unsupported;           // Why there are none.
};

// Each is judged alone: a card that is too old, or that does not answer, leaves the others usable.
const std::vector<Card>& cards();

// One card's part of the monitor process's `readings`. If it gave none, only a "state": "hung" or "unknown".
Json reading_of(const Json& readings, const std::string& uuid);

// Each card as CUDA describes it, with its reading.
Json describe_cards(const Json& readings);

// The driver's versions, or why there is no driver.
Json describe_driver(const std::string& version);

}  // namespace keel::safety
