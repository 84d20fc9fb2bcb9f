#include "safety/post_mortem.h"

#include <map>

#include "safety/clock.h"
#include "safety/marker.h"
#include "safety/platform.h"
#include "safety/record.h"

namespace keel::safety {
namespace {

bool is_header(const Json& value) { return field(value, "devices").is_array() && field(value, "boot").is_string(); }

}  // namespace

PostMortem::PostMortem(Store& store, const std::string& id) : header(store.read(marker_name(id))) {
  known = is_header(header);
  marker_damaged = !known;
  time = number_of(header, "time").value_or(now());
  bool faulted = false;
  std::map<double, int> unanswered;
  for (const Json& entry : read_record(store, id)) {
    const std::string type = text_of(entry, "type"), state = text_of(entry, "state");
    const double index = number_of(entry, "device").value_or(0);
    if (!known && is_header(entry)) {
      header = entry;
      known = true;
    }
    if (known && type == "int8") {
      for (Json& device : header["devices"]) {
        if (number_of(device, "index") != index) continue;
        device.emplace("int8", Json{{"by", text_of(entry, "text")}, {"time", entry["time"]}});
      }
    }
    if (known && type == "unobserved") header.emplace("unobserved", text_of(entry, "text"));
    if (!entry.contains("aftermath")) time = entry["time"];
    if (type == "node") location = {text_of(entry, "text"), false};
    location.node = text_of(entry, "node", location.node);
    location.observed |= type == "attention";
    faulted |= type == "fatal" || state == "lost";
    if (type == "aftermath") benign = !faulted && text_of(entry, "kind") == "process_died";
    if (state == "lost") lost.insert(index);
    if (state == "ok") unanswered[index] = 0;
    if (state == "silent" || state == "hung") ++unanswered[index];
  }
  for (const auto& [index, samples] : unanswered) {
    if (samples >= kUnansweredSamples) unanswering.insert(index);
  }
  known &= !store.is_empty(marker_name(id));  // The disk was full, so the record may lack a launch too.
  if (!known) header = Json::object();
  header["id"] = id;
}

bool PostMortem::rebooted() const {
  const std::string then = text_of(header, "boot"), current = boot_id();
  return !then.empty() && !current.empty() && then != current;
}

}  // namespace keel::safety
