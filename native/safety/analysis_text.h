// The result of `analyze`, laid out for a terminal.
#pragma once

#include <string>

#include "safety/json.h"

namespace keel::safety {

std::string analysis_text(const Json& analysis);

}  // namespace keel::safety
