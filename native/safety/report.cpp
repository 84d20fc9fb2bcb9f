#include "safety/report.h"

#include <spdlog/fmt/fmt.h>

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "safety/advice.h"

namespace keel::safety {
namespace {

Json verdict(const std::string& state, const std::string& text, const std::vector<std::string>& steps = {}) {
  return {{"state", state}, {"text", text}, {"next_steps", steps}};
}

Json judge(const Json& device, const std::string& command) {
  if (const std::string fault = text_of(device, "fault"); !fault.empty()) {
    return verdict("faulted", "Stopped. " + fault,
                   {fmt::format("Then see the order of events: `{} analyze`", command)});
  }
  if (device["state"] == "lost") return verdict("faulted", "Lost: the card does not answer.", {"Reboot the machine."});
  if (const Json& incident = device["safe_mode_incident"]; !incident.is_null()) {
    return verdict("safe_mode", "Safe mode: PyTorch attention only. " + describe_incident(incident),
                   incident_steps(incident, command));
  }
  if (const std::string reason = text_of(device, "unsupported"); !reason.empty()) {
    return verdict("unsupported", fmt::format("PyTorch attention only: {}.", reason));
  }

  std::map<std::string, std::size_t> count;
  std::map<std::string, std::string> reason;
  for (const Json& result : device["kernels"]) {
    ++count[text_of(result, "state")];
    reason.try_emplace(text_of(result, "state"), text_of(result, "reason"));
  }
  const std::size_t total = device["kernels"].size();
  const std::string retest = fmt::format("`{} selftest`", command);
  if (count["failed"] > 0) {
    return verdict(count["failed"] == total ? "refused" : "partly_refused",
                   fmt::format("{} of {} kernels failed the self-test and are not used: {}.", count["failed"], total,
                               reason["failed"]),
                   {"Remove any overclock, update the driver and test again: " + retest,
                    "If they fail again, send this report to Keel's maintainers."});
  }
  if (count["untested"] > 0) {
    return verdict("untested", fmt::format("Not tested yet: {}.", reason["untested"]),
                   {"Queue a render, which tests first; or close other GPU programs and run " + retest});
  }
  return verdict("ready",
                 fmt::format("Ready: all {} kernels passed the self-test, and there is nothing to do. That shows "
                             "correct results, not that the card is stable under long load.",
                             total));
}

std::string show(const Json& object, const std::string& key, const std::string& unit = "") {
  const Json& value = field(object, key);
  if (value.is_null()) return "unknown";
  if (value.is_boolean()) return value == true ? "on" : "off";
  if (value.is_number_float()) return fmt::format("{:.4g}{}", value.get<double>(), unit);
  return (value.is_string() ? value.get<std::string>() : dump(value)) + unit;
}

std::string show_throttle(const Json& mask) {
  static constexpr std::array kReasons = {
      "idle",           "application clocks", "power cap",        "hardware slowdown",
      "sync boost",     "software thermal",   "hardware thermal", "power brake",
      "display clocks", "board limit",        "reliability"};
  if (!mask.is_number()) return "unknown";
  std::string text;
  for (std::size_t bit = 0; bit < kReasons.size(); ++bit) {
    if ((mask.get<std::uint64_t>() >> bit & 1U) != 0)
      text += fmt::format("{}{}", text.empty() ? "" : ", ", kReasons.at(bit));
  }
  return text.empty() ? "none" : text;
}

std::string kernels_text(const Json& device) {
  std::string text;
  for (const auto& item : device["kernels"].items()) {
    const Json& result = item.value();
    text += fmt::format("\n  {:36} {}", item.key(), text_of(result, "state"));
    if (result.contains("reason")) {
      text += ": " + text_of(result, "reason");
    } else {
      text += fmt::format(", error {:.1f}%", number_of(result, "error_percent").value_or(0));
    }
  }
  return text.empty() ? "" : fmt::format("\n\nKernels on GPU {}{}", show(device, "index"), text);
}

std::string hardware_text(const Json& device) {
  const auto value = [&](const char* key, const char* unit = "") { return show(device, key, unit); };
  std::string text = fmt::format("\n\n{}\n  {}, {}", name_device(device), value("uuid"), value("capability"));
  text += fmt::format("\n  memory {} used of {}; shared memory {} a block; {}", value("memory_mib", " MiB"),
                      value("memory_total_mib", " MiB"), value("shared_bytes_per_block", " bytes"),
                      value("multiprocessors", " SMs"));
  text += fmt::format("\n  driver model {}; watchdog {}", value("driver_model"), value("watchdog"));
  text += fmt::format("\n  power {}; limit {}, default {}, range {} to {}; temperature {}", value("power_w", " W"),
                      value("power_limit_w", " W"), value("power_default_w", " W"), value("power_min_w", " W"),
                      value("power_max_w", " W"), value("temperature_c", " C"));
  text +=
      fmt::format("\n  core clock {} of {}, offset {}; memory clock {} of {}, offset {}", value("clock_mhz", " MHz"),
                  value("clock_max_mhz", " MHz"), value("clock_offset_mhz", " MHz"), value("memory_clock_mhz", " MHz"),
                  value("memory_clock_max_mhz", " MHz"), value("memory_clock_offset_mhz", " MHz"));
  text += fmt::format("\n  throttling: {}", show_throttle(device["throttle"]));
  text +=
      fmt::format("\n  PCIe generation {} of {}, lanes {} of {}, replays {}", value("pcie_generation"),
                  value("pcie_max_generation"), value("pcie_width"), value("pcie_max_width"), value("pcie_replays"));
  if (!field(device, "size_rule").empty()) text += "\n  size rule: " + show(device["size_rule"], "summary");
  return text;
}

std::string render_text(const Json& usage) {
  if (!usage.is_object()) return "\n  none is recorded, or it did not finish";
  std::string text;
  for (const auto& [key, form] : {std::pair{"calls", "\n  calls on {1}: {0}"},
                                  {"kernels", "\n  calls of the kernel {1}: {0}"},
                                  {"fallbacks", "\n  fallbacks ({}): {}"}}) {
    for (const auto& item : field(usage, key).items())
      text += fmt::format(fmt::runtime(form), dump(item.value()), item.key());
  }
  if (text.empty()) return "\n  no attention calls";
  return text + fmt::format("\n  peak scratch {:.1f} MB", number_of(usage, "peak_scratch_bytes").value_or(0) / 1e6);
}

}  // namespace

Json make_report(Json facts) {
  const std::string command = facts["command"];
  for (Json& device : facts["devices"]) {
    device["verdict"] = judge(device, command);
    for (const char* said_in_verdict : {"fault", "unsupported", "safe_mode_incident"}) device.erase(said_in_verdict);
  }
  if (Json& incident = facts["last_incident"]; !incident.is_null()) {
    incident["text"] = describe_incident(incident);
    incident["next_steps"] = incident_steps(incident, command);
  }
  facts.erase("command");
  return facts;
}

std::string report_text(const Json& report) {
  const Json& driver = report["driver"];
  const Json& incident = report["last_incident"];
  std::string text;
  bool incident_device_listed = false;
  bool steps_shown = false;
  for (const Json& device : report["devices"]) {
    text += fmt::format("{}: {}{}\n", name_device(device), text_of(device["verdict"], "text"),
                        number_steps(device["verdict"]["next_steps"], "  "));
    incident_device_listed |= device["uuid"] == field(field(incident, "device"), "uuid");
    steps_shown |= device["verdict"]["state"] == "safe_mode";
  }
  if (report["devices"].empty()) {
    text += fmt::format("No NVIDIA GPU: {}. Keel's nodes use PyTorch attention.\n",
                        text_of(driver, "absence", "the driver lists none"));
  }
  if (text_of(incident, "kind") == "device_lost" && !incident_device_listed) {
    text += fmt::format("{} is missing since the last incident. If it is still fitted, reboot.\n",
                        name_device(field(incident, "device")));
  }
  for (const Json& problem : report["problems"]) text += problem.get<std::string>() + "\n";
  text.pop_back();

  for (const Json& device : report["devices"]) text += kernels_text(device);
  text += "\n\nVersions";
  for (const auto& item : field(report, "versions").items())
    text += fmt::format("\n  {} {}", item.key(), show(report["versions"], item.key()));
  text += fmt::format("\n  NVIDIA driver {}, for CUDA {}\n  kernel build {}", show(driver, "version"),
                      show(driver, "cuda"), show(driver, "kernel_build"));
  text += "\n\nLast render" + render_text(report["last_render"]);
  text += "\n\nLast incident\n  " + text_of(incident, "text", "none");
  if (!steps_shown) text += number_steps(field(incident, "next_steps"), "  ");
  if (!field(report, "comparison").empty()) text += "\n\nSpeed and error";
  for (const Json& row : field(report, "comparison")) {
    const std::string figures =
        fmt::format("{}, error {:.2f}%", show(row, "ms", " ms"), 100 * number_of(row, "error").value_or(0));
    text += fmt::format("\n  {:16} {}", show(row, "backend"), number_of(row, "error") ? figures : show(row, "note"));
  }
  for (const Json& device : report["devices"]) text += hardware_text(device);
  return text;
}

}  // namespace keel::safety
