#include "safety/timeline.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <map>

#include "safety/signs.h"

namespace keel::safety {
namespace {

// The first line, without anything that a terminal would obey.
std::string one_line(std::string text) {
  text.resize(std::min({text.find('\n'), text.size(), std::size_t{200}}));
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

std::string describe_sample(const Json& sample) {
  std::string text;
  for (const auto& [key, unit] :
       {std::pair{"power_w", "W"}, {"temperature_c", "C"}, {"clock_mhz", "MHz"}, {"memory_mib", "MiB"}}) {
    if (const auto value = number_of(sample, key))
      text += fmt::format("{}{:.0f} {}", text.empty() ? "" : ", ", *value, unit);
  }
  return text;
}

// Keeps each device's first INT8 launch, on the wall clock. A header has it only if the record has rotated.
void note_int8(Json& devices, const Moment& moment, double offset) {
  for (Json& device : devices) {
    if (moment.kind == "int8" && moment.time && device.is_object() && number_of(device, "index") == moment.device) {
      device["int8"] = {{"by", moment.text}, {"time", *moment.time}};
    } else if (const auto time = number_of(field(device, "int8"), "time"); time && moment.kind == "begin") {
      device["int8"]["time"] = *time + offset;
    }
  }
}

}  // namespace

Timeline::Timeline(const Json& source)
    : name(text_of(source, "name")), kind(text_of(source, "kind")), devices(field(source, "devices")) {
  double offset = 0;
  std::map<std::optional<double>, Moment> first_silence;
  for (const Json& entry : field(source, "entries")) {
    Moment moment{text_of(entry, "type"), text_of(entry, "text"), number_of(entry, "time"),
                  number_of(entry, "slack").value_or(0), number_of(entry, "device")};
    if (moment.kind == "begin") {
      offset = number_of(entry, "utc_offset").value_or(0);
      devices = field(entry, "devices");
      moment.text = text_of(entry, "activity");
    }
    if (moment.time) *moment.time += offset;
    if (moment.kind == "begin" || moment.kind == "int8") note_int8(devices, moment, offset);

    if (moment.kind == "sample") {
      const std::string state = text_of(entry, "state");
      if (state == "ok") {
        first_silence.erase(moment.device);
        moment.text = describe_sample(entry);
        healthy.push_back(moment);
        for (const char* key : {"power_w", "temperature_c"}) {
          if (number_of(entry, key) > number_of(peaks, key)) peaks[key] = entry[key];
        }
        continue;
      }
      if (state != "silent" && state != "lost") continue;  // A card that reports nothing may be perfectly well.
      moment = first_silence.try_emplace(moment.device, moment).first->second;
      if (state != "lost") continue;
      moment.kind = "lost";
      moment.text = "the card no longer answers";
    } else if (moment.kind == "aftermath") {
      moment.kind = text_of(entry, "kind") == "device_lost" ? "lost_unseen" : text_of(entry, "kind");
    } else if (moment.kind == "log") {
      const Sign sign = read_sign(moment.text);
      if (sign.kind.empty() && kind != "record") continue;
      if (!sign.kind.empty()) moment.kind = sign.kind;
      if (sign.kind == "fatal") moment.text = name_error(sign.code);
      if (sign.kind == "sampling") moment.text = "a progress bar";
    }
    moment.text = one_line(moment.text);
    const bool repeat = moment.kind == "lost" ? first("lost") != nullptr
                                              : !moments.empty() && moments.back().kind == moment.kind &&
                                                    moments.back().text == moment.text;
    if (!repeat && !(moment.kind == "begin" && first("begin") != nullptr)) moments.push_back(std::move(moment));
  }
}

const Moment* Timeline::first(const std::string& of_kind) const {
  const auto found = std::ranges::find(moments, of_kind, &Moment::kind);
  return found != moments.end() ? &*found : nullptr;
}

std::optional<double> Timeline::suspect() const {
  for (const char* blame : {"lost", "lost_unseen", "fatal", "reboot"}) {
    if (const Moment* moment = first(blame); moment != nullptr && moment->device) return moment->device;
  }
  std::map<std::optional<double>, std::size_t> last_heard;
  for (std::size_t i = 0; i < healthy.size(); ++i) last_heard[healthy[i].device] = i;
  const auto found = std::ranges::min_element(last_heard, {}, [](const auto& entry) { return entry.second; });
  return found != last_heard.end() ? found->first : std::nullopt;
}

Json flight(const std::vector<Json>& record) {
  Json samples = Json::array();
  Json events = Json::array();
  const double start = record.empty() ? 0 : number_of(record.front(), "time").value_or(0);
  const double offset = record.empty() ? 0 : number_of(record.front(), "utc_offset").value_or(0);
  for (const Json& entry : record) {
    if (text_of(entry, "type") != "sample") continue;
    Json sample = {{"seconds", number_of(entry, "time").value_or(start) - start}};
    for (const char* key : {"device", "power_w", "temperature_c", "clock_mhz", "memory_mib"})
      sample[key] = field(entry, key);
    samples.push_back(std::move(sample));
  }
  const Timeline timeline(Json{{"kind", "record"}, {"entries", record}});
  for (const Moment& moment : timeline.moments) {
    if (moment.kind == "begin" || !moment.time) continue;
    events.push_back({{"seconds", *moment.time - offset - start}, {"type", moment.kind}, {"text", moment.text}});
  }
  return {{"samples", samples}, {"events", events}};
}

}  // namespace keel::safety
