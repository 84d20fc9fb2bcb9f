// The diagnostics report.
#pragma once

#include <string>

#include "safety/json.h"

namespace keel::safety {

// Gives each device in `Monitor::facts` its verdict.
Json make_report(Json facts);

// The Python layer may have added "versions", "comparison" and each device's "size_rule".
std::string report_text(const Json& report);

}  // namespace keel::safety
