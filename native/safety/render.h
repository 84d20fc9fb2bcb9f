// The evidence of one render while it runs: its marker, its flight record and a count of its attention calls.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "safety/json.h"
#include "safety/marker.h"
#include "safety/post_mortem.h"
#include "safety/record.h"

namespace keel::safety {

struct AttentionCall {
  std::optional<int> device;  // None on the CPU.
  std::string backend;
  std::optional<std::string> kernel;  // The INT8 kernel that is about to launch, if one is.
  std::vector<std::int64_t> shape;
  std::uint64_t scratch_bytes = 0;
  std::optional<std::string> fallback_reason;
};

// Another library's kernel goes by its backend's name.
std::string whose(const AttentionCall& call);

// What a card's samples give cause for.
enum class Health { kNoConcern, kUnanswering, kLost };

class Render {
 public:
  Render(Store& store, Json header);

  void note(const std::string& type, const std::string& text, double time, std::optional<int> device = {});
  void note_node(const std::string& label);
  // The first INT8 launch on a device is on disk before this returns.
  void note_call(AttentionCall call);
  // Marks the render, on disk, as one in which attention ran out of Keel's sight.
  void note_unobserved(const std::string& cause);
  // `again` says that the device was already down when the render began.
  void note_fault(int device, int code, bool again);
  // The render will end with an error.
  void note_failure();
  // `at` pins the sample to an event just noted.
  Health add_sample(int device, Json sample, std::optional<double> at);

  // Sleeps until the next sample is due. Returns false, and closes the record, when there are to be no more.
  bool await_sample();
  // Clears the marker. After an error the samples go on briefly.
  void finish();
  void stop_sampling();

  Json header();
  Location location();
  Json usage();

 private:
  std::mutex mutex_;
  Json header_;
  std::optional<Marker> marker_;
  RecordWriter record_;
  std::condition_variable finished_;
  std::optional<double> stop_time_;
  double sample_time_ = 0;  // When the latest sample fell due.

  bool failed_ = false;

  Location location_;
  std::set<std::string> backends_in_node_;
  AttentionCall last_call_;
  std::uint64_t call_count_ = 0;
  std::uint64_t peak_scratch_bytes_ = 0;
  std::map<std::string, std::uint64_t> calls_, kernels_, fallbacks_;
  std::set<std::string> unobserved_;
  std::set<int> devices_with_int8_;
  std::set<int> faulted_;
  std::map<int, int> unanswered_;  // In a row, for each device that has answered.
};

}  // namespace keel::safety
