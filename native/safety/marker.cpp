#include "safety/marker.h"

#include <chrono>
#include <set>

#include "safety/clock.h"

namespace keel::safety {

std::string marker_name(const std::string& stem, const char* extension) { return "markers/" + stem + extension; }
std::string owner_of(const std::string& id) { return id.substr(id.rfind('-') + 1); }

Json make_header(const std::string& activity, const Json& devices, int utc_offset) {
  return {{"type", "begin"},   {"version", kStateVersion}, {"id", new_id()},       {"time", now()},
          {"boot", boot_id()}, {"utc_offset", utc_offset}, {"activity", activity}, {"devices", devices}};
}

Marker::Marker(Store& store, const Json& header)
    : store_(store),
      name_(marker_name(text_of(header, "id"))),
      lock_(store.prepare(marker_name(text_of(header, "id"), ".lock"))),
      close_notice_(store.path(marker_name(process_name(), kClosed))) {
  (void)store.prepare("incidents/");  // A disk that fills meanwhile has no room for a new folder.
  update(header);
}

Marker::~Marker() {
  try {
    store_.remove(name_);
    sync_file(store_.path("markers"));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the marker stays, and the next start reports it.
  }
}

void Marker::update(const Json& header) {
  if (store_.write(name_, header)) {
    saved_devices_ = header["devices"];
  } else if (saved_devices_ != header["devices"]) {
    store_.leave_empty(name_);
  }
}

// In a folder that cannot be written, a lock that is missing cannot be made. Its owner is dead all the same.
MarkerClaim::MarkerClaim(Store& store, const std::string& id)
    : lock_(store.path(marker_name(id, ".lock"))),
      abandoned_((lock_.held() || !store.exists(marker_name(id, ".lock"))) && store.exists(marker_name(id))) {}

void sweep_markers(Store& store) {
  namespace fs = std::filesystem;
  std::set<std::string> owners;
  const std::vector<std::string> closed = store.list("markers", kClosed), outlived = store.list("markers", kOutlived);
  for (const std::string& id : store.list("markers", ".json")) owners.insert(owner_of(id));
  for (const auto& [stems, extension] : {std::pair(&closed, kClosed), std::pair(&outlived, kOutlived)}) {
    for (const std::string& owner : *stems) {
      if (!owners.contains(owner)) store.remove(marker_name(owner, extension));
    }
  }

  // A young lock or draft may be one that a live process is about to use.
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::minutes(1);
  std::error_code error, ignored;
  for (fs::directory_iterator file(store.path("markers"), error), end; !error && file != end; file.increment(error)) {
    const fs::path& path = file->path();
    if (fs::last_write_time(path, ignored) > long_ago) continue;
    if (path.stem().extension() == ".json") fs::remove(path, ignored);
    if (path.extension() == ".lock" && !fs::exists(fs::path(path).replace_extension(".json"), ignored)) {
      const FileLock removed_if_free(path);
    }
  }
}

}  // namespace keel::safety
