#include "safety/probe.h"

#include <spdlog/fmt/fmt.h>

#include "runtime/cuda/images.h"
#include "runtime/plan/catalogue.h"

namespace keel::safety {
namespace {

Card examine(int index) {
  Card card;
  card.index = index;
  try {
    card.info = driver().device_info(index);
  } catch (const CudaError& error) {
    card.unsupported = fmt::format("the driver cannot describe it ({})", error.what());
    return card;
  }
  card.unsupported = card_obstacle(card.info, driver().version());
  if (!card.unsupported.empty()) return card;
  for (const NamedVariant& kernel : kVariants) {
    if (runs_on(kernel, card.info)) card.kernels.emplace_back(kernel.name);
  }
  if (card.kernels.empty()) card.unsupported = "this build of Keel has no kernel for it";
  return card;
}

Json known(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json describe(const Card& card, const Json& readings) {
  const DeviceInfo& info = card.info;
  Json device = {{"index", card.index},
                 {"name", info.name},
                 {"uuid", info.uuid},
                 {"one_of_several", number_of(readings, "count") > 1 || cards().size() > 1}};
  const bool described = !info.uuid.empty();
  device["capability"] = described ? Json(fmt::format("sm_{}", info.capability)) : Json();
  device["multiprocessors"] = described ? Json(info.multiprocessors) : Json();
  device["memory_total_mib"] = described ? Json(info.memory_bytes >> 20U) : Json();
  device["shared_bytes_per_block"] = described ? Json(info.shared_bytes_per_block) : Json();
  device["watchdog"] = described ? Json(info.watchdog) : Json();
  device.update(reading_of(readings, info.uuid));
  device.erase("time");
  return device;
}

}  // namespace

const std::vector<Card>& cards() {
  static const auto* const kCards = [] {
    auto* found = new std::vector<Card>;  // Never destroyed: a self-test's thread may use it during exit.
    for (int index = 0; index < driver().device_count(); ++index) found->push_back(examine(index));
    return found;
  }();
  return *kCards;
}

Json reading_of(const Json& readings, const std::string& uuid) {
  const Json& reading = field(field(readings, "cards"), uuid);
  return reading.is_object() ? reading : Json{{"state", text_of(readings, "state", "unknown")}};
}

Json describe_cards(const Json& readings) {
  Json devices = Json::array();
  for (const Card& card : cards()) devices.push_back(describe(card, readings));
  return devices;
}

Json describe_driver(const std::string& version) {
  const int cuda = driver().version();
  return {{"absence", known(driver().absence())},
          {"version", known(version)},
          {"cuda", cuda > 0 ? Json(fmt::format("{}.{}", cuda / 1000, cuda % 1000 / 10)) : Json()},
          {"kernel_build", kernel_build_id()}};
}

}  // namespace keel::safety
