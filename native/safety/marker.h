// The marker that is on disk while work runs, and what can be learnt from one whose process has died.
#pragma once

#include <string>
#include <vector>

#include "safety/json.h"
#include "safety/platform.h"
#include "safety/store.h"

namespace keel::safety {

// Beside its markers, a dead process may have one of these files: it was told to end, or its monitor outlived it.
inline constexpr const char* kClosed = ".closed";
inline constexpr const char* kOutlived = ".outlived";

std::string marker_name(const std::string& stem, const char* extension = ".json");
// The `process_name()` of the process that made this id.
std::string owner_of(const std::string& id);

// Describes one piece of work; it is both the marker and the record's first line. A device gains
// "int8": {"by", "time"} when an INT8 kernel first launches on it, and the header "unobserved" with a cause.
Json make_header(const std::string& activity, const Json& devices, int utc_offset);

// On disk from construction to destruction. Its lock tells other processes that the owner lives.
class Marker {
 public:
  Marker(Store& store, const Json& header);
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker();

  // If a launch, or the start, cannot be written, the marker is left empty. Then nobody can tell what had run.
  void update(const Json& header);

 private:
  Store& store_;
  std::string name_;
  Json saved_devices_;
  FileLock lock_;
  CloseNotice close_notice_;
};

// Holds the lock of another process's marker, if that process is dead.
class MarkerClaim {
 public:
  MarkerClaim(Store& store, const std::string& id);

  [[nodiscard]] bool abandoned() const { return abandoned_; }

 private:
  FileLock lock_;
  bool abandoned_;
};

// Removes what killed processes left beside the markers: locks, drafts, and notices that no marker needs.
void sweep_markers(Store& store);

}  // namespace keel::safety
