// What a set of files can and cannot say about a lost GPU.
#pragma once

#include <string>

#include "safety/json.h"

namespace keel::safety {

// `sources` are as `Timeline` takes them. `local_devices` supply a power range that the files lack.
Json analyze(const Json& sources, const Json& local_devices, const std::string& command);

}  // namespace keel::safety
