// Reading JSON that came from a file, where any key may be missing or of the wrong type.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace keel::safety {

using Json = nlohmann::json;

// Null if there is no such key. Looping over null does nothing.
inline const Json& field(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

inline std::string text_of(const Json& object, const std::string& key, const std::string& otherwise = "") {
  const Json& value = field(object, key);
  return value.is_string() ? value.get<std::string>() : otherwise;
}

inline std::optional<double> number_of(const Json& object, const std::string& key) {
  const Json& value = field(object, key);
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

// One line. Bytes that are not UTF-8, as in a localised system message, are replaced.
inline std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace keel::safety
