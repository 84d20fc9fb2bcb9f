// Flight records, ComfyUI logs and nvidia-smi tables, brought to one clock and one vocabulary.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "safety/json.h"

namespace keel::safety {

struct Moment {
  std::string kind;  // A record entry's type, a `Sign`'s kind, "reboot" or "process_died".
  std::string text;
  std::optional<double> time;  // On the wall clock. It happened between this and `slack` seconds later.
  double slack = 0;
  std::optional<double> device;
};

struct Timeline {
  std::string name;
  std::string kind;  // "record", "csv" or "log".
  Json devices;
  std::vector<Moment> moments;  // In the file's order.
  std::vector<Moment> healthy;  // The samples that a card answered.
  Json peaks = Json::object();

  // `source` is {"name", "kind", "devices", "entries"}, with entries shaped as a record's.
  explicit Timeline(const Json& source);

  [[nodiscard]] const Moment* first(const std::string& of_kind) const;
  // The device that the file blames, else the first to fall silent.
  [[nodiscard]] std::optional<double> suspect() const;
};

// For a plot: {"samples", "events"}, in seconds from the record's start.
Json flight(const std::vector<Json>& record);

}  // namespace keel::safety
