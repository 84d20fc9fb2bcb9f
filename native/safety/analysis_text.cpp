#include "safety/analysis_text.h"

#include <spdlog/fmt/fmt.h>

#include <map>

#include "safety/advice.h"

namespace keel::safety {

std::string analysis_text(const Json& analysis) {
  static const std::map<std::string, std::string> kLabels = {
      {"begin", "start of the"},
      {"node", "node"},
      {"attention", "first attention call:"},
      {"int8", "FIRST INT8 LAUNCH:"},
      {"self_test", "self-test"},
      {"sample", "last sign of life:"},
      {"lost", "GPU LOST:"},
      {"lost_unseen", "the record stops; GPU LOST by the next start"},
      {"reboot", "the record stops; the machine went down"},
      {"process_died", "the record stops; the process died"},
      {"sampling", "sampling:"},
      {"fatal", "FATAL:"},
      {"end", "end"}};
  std::string text = "Files";
  for (const Json& file : analysis["files"]) {
    text += fmt::format("\n  {} ({})", text_of(file, "name"), text_of(file, "kind"));
    if (file["samples"] == 0 && file["events"] == 0) text += ": nothing in it was recognised";
    if (const auto power = number_of(file["peaks"], "power_w")) text += fmt::format(", peak {:.0f} W", *power);
    if (const auto heat = number_of(file["peaks"], "temperature_c")) text += fmt::format(", peak {:.0f} C", *heat);
  }
  text += analysis["timeline"].empty() ? "\n\nNo events were found" : "\n\nTimeline";
  for (const Json& moment : analysis["timeline"]) {
    const auto label = kLabels.find(text_of(moment, "type"));
    text += fmt::format("\n  {:23}  {:6}  {}{}", text_of(moment, "time", "no time"), text_of(moment, "source"),
                        label != kLabels.end() ? label->second + " " : "", text_of(moment, "text"));
  }
  text += fmt::format(
      "\n\nWhat happened?\n  {}\nHad an INT8 attention kernel run?\n  {}\n"
      "Did aimdo's \"VRAM Allocation failed\" come before or after the loss?\n  {}",
      text_of(analysis["failure"], "text"), text_of(analysis["int8_launched"], "text"),
      text_of(analysis["aimdo_order"], "text"));
  if (!analysis["next_steps"].empty()) text += "\n\nNext steps" + number_steps(analysis["next_steps"], "  ");
  return text;
}

}  // namespace keel::safety
