#include "safety/incidents.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "safety/clock.h"
#include "safety/marker.h"
#include "safety/probe.h"
#include "safety/record.h"

namespace keel::safety {
namespace {

constexpr std::size_t kIncidentsKept = 10;
constexpr const char* kUnreadable = "unreadable";  // The key and the kind of what stands in for a whole folder.

std::string incident_name(const std::string& key) { return "incidents/" + key + ".json"; }
bool holds_safe_mode(const Json& incident) { return field(incident, "safe_mode") == true; }
bool ran_int8(const Json& device) { return field(device, "int8").is_object(); }
double index_of(const Json& device) { return number_of(device, "index").value_or(0); }

std::string key_of(const Json& header, const Json& device) {
  return fmt::format("{}_{}", text_of(header, "id"), index_of(device));
}

Json make_incident(const Json& header, const Json& device, const Failure& failure) {
  const bool unknown = failure.kind == "damaged" && device.is_null();
  return {{"kind", failure.kind},
          {"detail", failure.detail},
          {"node", failure.location.node},
          {"node_observed", failure.location.observed},
          {"time", failure.time},
          {"utc_offset", field(header, "utc_offset")},
          {"activity", field(header, "activity")},
          {"record", field(header, "id")},
          {"device", device},
          {"unobserved", field(header, "unobserved")},
          {"safe_mode", unknown || (ran_int8(device) && failure.kind != "process_died")}};
}

// NVML may fail on a sound card, so unless it says "lost", CUDA must have lost sight of the card too.
bool gone(const Json& device, const Json& readings) {
  const std::string uuid = text_of(device, "uuid"), state = text_of(reading_of(readings, uuid), "state");
  const bool listed = std::ranges::any_of(cards(), [&](const Card& card) { return card.info.uuid == uuid; });
  return text_of(device, "state") == "ok" && (state == "lost" || (state != "ok" && !listed));
}

}  // namespace

Json Incidents::reconstruct(const std::string& key) {
  const PostMortem work(store_, key.substr(0, key.rfind('_')));
  const bool record_is_whole = !store_.is_empty(incident_name(key));  // Else the disk was full.
  Json suspect;
  for (const Json& device : field(work.header, "devices")) {
    if (key_of(work.header, device) == key && (record_is_whole || ran_int8(device))) suspect = device;
  }
  Json incident =
      make_incident(work.header, suspect,
                    {work.benign && record_is_whole ? "process_died" : "damaged", "", work.location, work.time});
  incident["stand_in"] = true;
  return incident;
}

void Incidents::refresh() {
  std::erase_if(unsaved_, [&](const std::string& key) {
    return store_.is_empty(incident_name(key)) && store_.write(incident_name(key), incidents_.at(key));
  });
  std::erase_if(incidents_, [&](const auto& entry) { return !unsaved_.contains(entry.first); });
  for (const std::string& key : store_.list("incidents", ".json")) {
    Json incident = store_.read(incident_name(key));
    if (store_.is_newer(incident_name(key)) || !store_.exists(incident_name(key))) continue;
    const bool whole = field(incident, "safe_mode").is_boolean() && field(incident, "kind").is_string();
    if (!whole) store_.report_damage(incident_name(key));
    incidents_.emplace(key, whole ? std::move(incident) : reconstruct(key));
  }
  prune();
  sweep_markers(store_);
  const bool incidents_readable = store_.check_readable("incidents");
  if (!store_.check_readable("markers") || !incidents_readable) {
    incidents_[kUnreadable] = {{"kind", kUnreadable}, {"safe_mode", true}, {"stand_in", true}};
  }
}

// Closed consoles are counted apart, so that no number of them pushes out a loss.
void Incidents::prune() {
  std::map<bool, std::size_t> newer;
  for (auto entry = incidents_.rbegin(); entry != incidents_.rend(); ++entry) {
    const bool surplus = ++newer[text_of(entry->second, "kind") == "process_died"] > kIncidentsKept;
    if (surplus && !holds_safe_mode(entry->second)) store_.remove(incident_name(entry->first));
  }
}

Json Incidents::abandoned() {
  Json found = Json::array();
  for (const std::string& id : store_.list("markers", ".json")) {
    if (owner_of(id) == process_name() || !MarkerClaim(store_, id).abandoned()) continue;
    const PostMortem work(store_, id);
    Json uuids = Json::array();
    for (const Json& device : field(work.header, "devices")) uuids.push_back(text_of(device, "uuid"));
    found.push_back({{"id", id}, {"time", work.time}, {"rebooted", work.rebooted()}, {"uuids", uuids}});
  }
  return found;
}

std::vector<Json> Incidents::recover(const std::string& id, const Json& readings, bool orderly) {
  const MarkerClaim claim(store_, id);
  if (!claim.abandoned() || store_.is_newer(marker_name(id))) return {};
  const PostMortem work(store_, id);
  const bool closed = store_.exists(marker_name(owner_of(id), kClosed));
  const bool outlived = store_.exists(marker_name(owner_of(id), kOutlived));

  const auto judge = [&](const Json& device) {
    Failure failure{"process_died", work.marker_damaged ? "its marker was damaged" : "", work.location, work.time};
    const bool unanswering = work.unanswering.contains(index_of(device));
    if (!work.known && !closed && !outlived) {
      failure.kind = "damaged";
    } else if ((work.lost.contains(index_of(device)) && text_of(device, "state") != "lost") ||
               (!work.rebooted() && gone(device, readings))) {
      failure.kind = "device_lost";
      failure.detail = "the process died, and the card no longer answered afterwards";
    } else if (work.rebooted() && !closed && !outlived) {
      // Someone who faces a black screen may press the power button, and Windows then shuts down in good order.
      if (!orderly || unanswering) failure.kind = "reboot";
      if (orderly) failure.detail = unanswering ? "the card had stopped answering" : "Windows shut down or signed out";
    }
    return failure;
  };

  const Json& devices = field(work.header, "devices");
  std::vector<Json> suspects;
  for (const Json& device : devices) {
    if (ran_int8(device) || judge(device).kind == "device_lost") suspects.push_back(device);
  }
  if (suspects.empty()) suspects.push_back(devices.empty() ? Json() : devices.front());

  std::vector<Json> found;
  bool saved = true;
  for (const Json& device : suspects) {
    const Failure failure = judge(device);
    const bool told = unsaved_.contains(key_of(work.header, device));
    const Json incident = add(work.header, device, failure);
    saved = saved && !unsaved_.contains(key_of(work.header, device));
    if (told) continue;
    found.push_back(incident);
    append_to_record(
        store_, id,
        {{"type", "aftermath"}, {"time", failure.time}, {"kind", failure.kind}, {"device", field(device, "index")}});
  }
  if (saved) store_.remove(marker_name(id));
  return found;
}

Json Incidents::add(const Json& header, const Json& device, const Failure& failure) {
  const std::string key = key_of(header, device);
  // The first account stands, unless the card turns out to be lost.
  const auto earlier = incidents_.find(key);
  if (earlier != incidents_.end() &&
      (failure.kind != "device_lost" || text_of(earlier->second, "kind") == failure.kind)) {
    return earlier->second;
  }
  const Json incident = make_incident(header, device, failure);
  if (!store_.write(incident_name(key), incident)) {
    unsaved_.insert(key);
    // A dead process's marker stays until its incident is saved. This process's goes when its work ends.
    const bool own = owner_of(text_of(header, "id")) == process_name();
    if (own && !store_.exists(incident_name(key))) store_.leave_empty(incident_name(key));
  }
  return incidents_[key] = incident;
}

void Incidents::amend(const Json& header) {
  for (auto& [key, incident] : incidents_) {
    if (field(incident, "record") != header["id"] || !field(incident, "unobserved").is_null()) continue;
    incident["unobserved"] = field(header, "unobserved");
    if (!store_.write(incident_name(key), incident)) unsaved_.insert(key);
  }
}

const Json& Incidents::safe_mode(const std::string& uuid) const {
  static const Json kNone;
  for (auto entry = incidents_.rbegin(); entry != incidents_.rend(); ++entry) {
    const Json& incident = entry->second;
    if (holds_safe_mode(incident) && text_of(field(incident, "device"), "uuid", uuid) == uuid) return incident;
  }
  return kNone;
}

Json Incidents::all() const {
  Json list = Json::array();
  for (const auto& [key, incident] : incidents_) list.push_back(incident);
  return list;
}

int Incidents::lift() {
  int lifted = 0;
  for (auto& [key, incident] : incidents_) {
    if (key == kUnreadable || incident.contains("lifted")) continue;
    Json after = incident;
    after.update({{"safe_mode", false}, {"lifted", true}});
    const bool held = holds_safe_mode(incident);
    const bool written = !incident.contains("stand_in") && store_.write(incident_name(key), after);
    // A full disk still allows removals. A marker that stayed would bring the incident back.
    if (!written && !((held || incident.contains("stand_in")) && store_.remove(incident_name(key)))) continue;
    if (held && !store_.remove(marker_name(key.substr(0, key.rfind('_')))) && !written) continue;
    incident = after;
    lifted += held ? 1 : 0;
  }
  return lifted;
}

std::set<std::string> Incidents::records_in_use() {
  const std::vector<std::string> running = store_.list("markers", ".json");
  std::set<std::string> ids(running.begin(), running.end());
  for (const auto& [key, incident] : incidents_) ids.insert(text_of(incident, "record"));
  return ids;
}

}  // namespace keel::safety
