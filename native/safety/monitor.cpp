#include "safety/monitor.h"

#include <chrono>
#include <thread>

#include "runtime/cuda/nvml.h"
#include "safety/clock.h"
#include "safety/marker.h"
#include "safety/platform.h"
#include "safety/record.h"

namespace keel::safety {
namespace {

Json timed_sample(const std::string& uuid) {
  const double asked = now();
  Json sample = nvml::sample(uuid);
  // A sample proves the card alive no later than it was asked, and lost no sooner than it answered.
  sample["time"] = sample["state"] == "ok" ? asked : now();
  return sample;
}

// Returns whether every card that answered when the work began is known to do so still.
bool sample_into_record(const Store& store, const std::string& id, const Json& header) {
  bool well = header.is_object();
  for (const Json& device : field(header, "devices")) {
    Json sample = timed_sample(text_of(device, "uuid"));
    well = well && (sample["state"] == "ok" || field(device, "state") != "ok");
    sample.update({{"type", "sample"}, {"device", field(device, "index")}, {"aftermath", true}});
    append_to_record(store, id, sample);
  }
  sync_file(store.path(record_name(id)));
  return well;
}

}  // namespace

Json read_cards(const std::vector<std::string>& uuids, bool settings) {
  Json readings = {{"cards", Json::object()}};
  for (const std::string& uuid : uuids) {
    Json& card = readings["cards"][uuid] = timed_sample(uuid);
    if (settings) card.update(nvml::settings(uuid));
  }
  if (settings) readings.update({{"driver", nvml::driver_version()}, {"count", nvml::device_count()}});
  return readings;
}

void record_aftermath(const std::filesystem::path& home, const std::string& owner) {
  Store store(home);
  Json headers = Json::object();
  for (const std::string& id : store.list("markers", ".json")) {
    if (owner_of(id) != owner) continue;
    headers[id] = store.read(marker_name(id));
    append_to_record(store, id, {{"type", "sampler"}, {"time", now()}, {"text", "saw the process end"}});
  }
  if (headers.empty()) return;

  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(kAftermathSeconds);
  bool well = true;
  for (bool last = false; !last;) {
    last = std::chrono::steady_clock::now() >= end;
    well = true;
    for (const auto& work : headers.items()) well = sample_into_record(store, work.key(), work.value()) && well;
    if (!last) std::this_thread::sleep_for(std::chrono::duration<double>(kSampleSeconds));
  }
  if (well && store.exists(marker_name(headers.begin().key()))) store.leave_empty(marker_name(owner, kOutlived));
}

}  // namespace keel::safety
