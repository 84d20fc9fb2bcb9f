// Crash memory: an incident for each piece of work that ended badly.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "safety/json.h"
#include "safety/post_mortem.h"
#include "safety/store.h"

namespace keel::safety {

struct Failure {
  // "device_lost", "fatal_error", "reboot" or "process_died"; "damaged" when the files no longer say which.
  std::string kind;
  std::string detail;
  Location location;
  double time = 0;
};

// Not thread-safe.
class Incidents {
 public:
  explicit Incidents(Store& store) : store_(store) {}

  // Rereads the folder. What cannot be read counts as an incident, unless its record shows otherwise.
  void refresh();
  // {"id", "time", "rebooted", "uuids"} for each marker whose process is dead.
  Json abandoned();
  // Turns such a marker into incidents, and returns them. `readings` are the monitor process's, taken now; `orderly`
  // says that the system logged a proper shutdown.
  std::vector<Json> recover(const std::string& id, const Json& readings, bool orderly);

  // An incident puts its device in safe mode if an INT8 kernel had launched there, unless the process merely died.
  Json add(const Json& header, const Json& device, const Failure& failure);
  // Passes on to the incidents of this work that part of it went unobserved.
  void amend(const Json& header);
  // The incident that holds this device in safe mode, or null. One that names no device holds them all.
  [[nodiscard]] const Json& safe_mode(const std::string& uuid) const;
  // Oldest first.
  [[nodiscard]] Json all() const;
  // Ends safe mode on every device, and marks every incident as dealt with. Returns how many held safe mode.
  int lift();
  // The records that incidents and running work refer to.
  std::set<std::string> records_in_use();

 private:
  Json reconstruct(const std::string& key);
  void prune();

  Store& store_;
  std::map<std::string, Json> incidents_;  // By file stem, and so oldest first.
  std::set<std::string> unsaved_;
};

}  // namespace keel::safety
