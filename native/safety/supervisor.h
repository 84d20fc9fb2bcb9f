// Decides whether a kernel may run, and keeps the evidence while renders do. One for each process.
// It never calls NVML: `readings` are what the monitor process answered. Python puts what it says into words.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "safety/incidents.h"
#include "safety/json.h"
#include "safety/marker.h"
#include "safety/render.h"
#include "safety/store.h"
#include "safety/verdicts.h"

namespace keel::safety {

// Which checks are made. A fault in this process always is.
struct Guard {
  bool self_test = true;
  bool safe_mode = true;
};

enum class Obstacle { kRefused, kNeedsTest, kFaulted, kSafeMode, kNeedsRefresh };
using Refusal = std::pair<Obstacle, std::string>;  // With the reason for kRefused and kNeedsTest.

class Supervisor {
 public:
  Supervisor(const std::filesystem::path& home, int utc_offset);

  // None if the kernel may run. An empty `kernel` stands for someone else's, which has no self-test.
  std::optional<Refusal> refusal(int device, const std::string& kernel, Guard guard);
  void note_call(AttentionCall call);
  // `code` is a fatal error that the driver itself returned.
  void note_fault(int device, int code);
  // Asks the driver whether each card's context still works, and notes the faults.
  void check_contexts();

  // Takes readings with settings, by which cards are described from then on.
  void observe(const Json& readings);
  // See Incidents::abandoned.
  Json abandoned();
  // Rereads the state folder, which another process may have changed. `orderly` has an entry for each marker to
  // recover.
  void refresh(const std::map<std::string, bool>& orderly);

  // The kernels due for a test. `asked` allows one in safe mode too.
  std::vector<std::string> due_for_test(int device, bool asked);
  // These two surround each child, which gets a marker of its own in case it takes the machine down.
  void begin_self_test(int device);
  void end_self_test(int device, const Json& reports, const std::string& ending);
  void forget_verdicts(int device);

  std::shared_ptr<Render> begin_render(const std::string& activity);
  // Null between renders.
  std::shared_ptr<Render> running();
  // `at` pins the samples to an event just noted.
  void add_samples(Render& render, const Json& readings, std::optional<double> at);
  void note_unobserved(const std::string& cause);
  void end_render();

  // {"faults", "safe_mode"}, each with an entry or null for each card, and {"news", "forced", "incidents", "problems"}.
  Json status();
  // Of the current render, else the last.
  Json usage();
  // {"driver", "devices"}, with each device's kernels.
  Json hardware();
  // Lifts safe mode and forgets verdicts. Returns how many incidents held safe mode.
  int reset();

 private:
  struct Fault {
    int code = 0;  // The CUDA error, or 0 for a lost card.
    double time = 0;
  };

  Verdicts& verdicts(int device);
  const Json& safe_mode(int device);
  void record_fault(const Json& header, int device, int code, const Location& location);

  Store store_;
  Incidents incidents_;
  int utc_offset_;

  std::recursive_mutex mutex_;
  bool refreshed_ = false;
  Json readings_;
  std::string driver_version_;
  std::map<int, Verdicts> verdicts_;
  // For each device, the kernels that have passed every check since its faults, incidents or verdicts last changed.
  std::map<int, std::set<std::string>> cleared_;
  std::map<int, Fault> faults_;
  std::map<int, Json> first_int8_;     // In this process, in or out of a render.
  std::vector<Json> news_, old_news_;  // Incidents that cost nothing, found since the last render began and before.
  std::set<std::string> forced_;       // The refusals that this render overrode.

  std::shared_ptr<Render> render_, last_render_;
  Json self_test_header_;
  std::optional<Marker> self_test_marker_;
};

}  // namespace keel::safety
