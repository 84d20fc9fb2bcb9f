// The only user of NVML, which can hang or crash on a lost card. It runs in a child process of the host.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "safety/json.h"

namespace keel::safety {

inline constexpr double kSampleSeconds = 0.1;
// How long sampling goes on after a render has failed or its process has died. NVML may notice a loss later than CUDA.
// The last sample is taken once that time is over, since a loss can freeze the machine for all of it.
inline constexpr double kAftermathSeconds = 3;

// {"cards": {uuid: sample}}, each with its "time". With `settings`, these too, and "driver" and "count".
Json read_cards(const std::vector<std::string>& uuids, bool settings);

// For when the process named `owner` has gone. If it left a marker, goes on sampling into its record, and then leaves
// word if the machine and the cards outlived it.
void record_aftermath(const std::filesystem::path& home, const std::string& owner);

}  // namespace keel::safety
