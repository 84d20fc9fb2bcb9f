// What Keel tells a user after an incident. It prints commands and never runs them.
#pragma once

#include <string>
#include <vector>

#include "safety/json.h"

namespace keel::safety {

// "GPU 0 (NVIDIA GeForce RTX 5060 Ti)"
std::string name_device(const Json& device);

// When, what happened, and whether an INT8 kernel had launched.
std::string describe_incident(const Json& incident);

// The command for about 83% of the card's default power limit, within its range.
std::string power_limit_step(const Json& device);

// The render again, without ComfyUI's weight paging.
std::string paging_step();

// `command` is how this user runs Keel's command line, without the subcommand.
std::string soak_step(const std::string& command);
std::vector<std::string> incident_steps(const Json& incident, const std::string& command);

// One step a line, each after `indent` and its number.
std::string number_steps(const Json& steps, const std::string& indent);

}  // namespace keel::safety
