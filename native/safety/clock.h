// Times are seconds since 1970. Adding a record's UTC offset gives the wall-clock time that logs show.
#pragma once

#include <string>

namespace keel::safety {

double now();

// A name that is unique and sorts by time: the UTC time, then `process_name()`.
std::string new_id();

// Random, and the same for the life of this process.
const std::string& process_name();

}  // namespace keel::safety
