// The flight record: one file of JSON lines for each render. Every line has a "type" and a "time".
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "safety/json.h"
#include "safety/store.h"

namespace spdlog {
class logger;
}

namespace keel::safety {

std::string record_name(const std::string& id);

// Writes a record that rotates once, at a fixed size. After a write fails it writes no more.
class RecordWriter {
 public:
  RecordWriter(Store& store, const Json& header);

  // The header opens each file, so that either one can be read alone.
  void set_header(const Json& header);
  // The entry survives the process once this returns, and a power cut after the next `sync`.
  void write(const Json& entry);
  void sync();
  void close();

 private:
  Store& store_;
  std::string name_;
  std::mutex mutex_;
  std::string header_;
  bool failed_ = false;
  std::shared_ptr<spdlog::logger> logger_;
};

// Both files' entries, oldest first. Lines that a power cut tore are left out.
std::vector<Json> read_record(const Store& store, const std::string& id);
// The newest record of a render that did something, else the newest.
std::vector<Json> read_last_record(const Store& store);
// Adds an entry to the record of a process that is gone.
void append_to_record(const Store& store, const std::string& id, const Json& entry);
// Removes all but the newest few and those in `keep`.
void prune_records(Store& store, const std::set<std::string>& keep);

}  // namespace keel::safety
