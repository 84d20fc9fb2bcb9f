// What NVML says of a card, found by UUID. A value that the card does not report is null, never zero.
// NVML can hang or crash on a lost card, so only the monitor process calls these, on one thread.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace keel::nvml {

// The display driver's version, such as "610.88", or empty.
std::string driver_version();

// All of the machine's cards, including those hidden from CUDA. 0 without NVML.
unsigned device_count();

// What changes only when the user changes it: power limits, top clocks, offsets, the link's best, the driver model, and
// nvidia-smi's number for the card.
nlohmann::json settings(const std::string& uuid);

// Power, temperature, clocks, memory, throttling and the link now. "state" is one of:
// "ok"; "lost"; "silent", when every query ends in an unknown error; "unknown", when NVML does not know the card.
nlohmann::json sample(const std::string& uuid);

}  // namespace keel::nvml
