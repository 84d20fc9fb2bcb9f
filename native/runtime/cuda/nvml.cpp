// The few declarations needed from nvml.h are restated here, since the CUDA compiler packages leave that header out.
#include "runtime/cuda/nvml.h"

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>

#include "runtime/cuda/shared_library.h"

namespace keel::nvml {
namespace {

using Json = nlohmann::json;
using Handle = struct OpaqueDevice*;

#ifdef _WIN32
constexpr const char* kLibraryName = "nvml.dll";
#else
constexpr const char* kLibraryName = "libnvidia-ml.so.1";
#endif

enum Result { kSuccess = 0, kNoFunction = 13, kLost = 15, kResetRequired = 16, kNoGpu = 28, kUnknownError = 999 };
constexpr int kGraphicsClock = 0;
constexpr int kMemoryClock = 2;
constexpr int kDieSensor = 0;
constexpr unsigned kInstantPowerField = 186;

struct Memory {
  std::uint64_t total, free, used;
};

struct ClockOffset {
  unsigned version;
  int clock, performance_state, mhz, min_mhz, max_mhz;
};

struct Temperature {
  unsigned version;
  int sensor, celsius;
};

struct FieldValue {
  unsigned field, scope;
  std::int64_t timestamp, latency;
  int type, result;
  unsigned value, padding;
};

class Library {
 public:
  Library() {
    try {
      library_.emplace(kLibraryName);
    } catch (const std::runtime_error&) {
      return;  // Without NVML every value is unknown.
    }
    if (call("nvmlInit_v2") != kSuccess) library_.reset();
  }

  template <typename... Args>
  int call(const char* name, Args... args) const {
    auto* function = library_ ? library_->symbol<int(Args...)>(name) : nullptr;
    return function != nullptr ? function(args...) : kNoFunction;
  }

  // Handles are kept: looking one up fails once any card in the machine is lost.
  int find(const std::string& uuid, Handle& handle) {
    Handle& kept = handles_[uuid];
    const int result = kept != nullptr ? kSuccess : call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &kept);
    handle = kept = result == kSuccess ? kept : nullptr;
    return result;
  }

 private:
  std::optional<SharedLibrary> library_;
  std::map<std::string, Handle> handles_;
};

Library& library() {
  static Library instance;
  return instance;
}

// A series of questions to one card, which remembers how they went.
class Queries {
 public:
  explicit Queries(const std::string& uuid) {
    const int result = library().find(uuid, handle_);
    lost_ = result == kLost && device_count() == 1;
    failed_ = result == kLost || result == kUnknownError;
  }

  template <typename... Args>
  bool ask(const char* name, Args... args) {
    const int result = handle_ != nullptr ? library().call(name, handle_, args...) : kNoFunction;
    lost_ |= result == kLost || result == kResetRequired || result == kNoGpu;
    failed_ |= result == kUnknownError;
    return result == kSuccess;
  }

  template <typename T = unsigned, typename... Args>
  Json number(const char* name, Args... args) {
    T value{};
    return ask(name, args..., &value) ? Json(value) : Json();
  }

  Json watts(const char* name) {
    unsigned milliwatts = 0;
    return ask(name, &milliwatts) ? Json(milliwatts / 1000.0) : Json();
  }

  Json clock_offset(int clock) {
    ClockOffset offset{};
    offset.version = sizeof(ClockOffset) | 1U << 24U;
    offset.clock = clock;
    return ask("nvmlDeviceGetClockOffsets", &offset) ? Json(offset.mhz) : Json();
  }

  // Old drivers have only the second function, and CUDA 14 only the first.
  Json temperature() {
    Temperature die{sizeof(Temperature) | 1U << 24U, kDieSensor, 0};
    return ask("nvmlDeviceGetTemperatureV", &die) ? Json(die.celsius) : number("nvmlDeviceGetTemperature", kDieSensor);
  }

  // A laptop gives only the enforced one.
  Json power_limit() {
    const Json chosen = watts("nvmlDeviceGetPowerManagementLimit");
    return chosen.is_null() ? watts("nvmlDeviceGetEnforcedPowerLimit") : chosen;
  }

  // The usual figure is a one-second average, so it is only the second choice.
  Json power() {
    FieldValue instant{};
    instant.field = kInstantPowerField;
    const bool known = ask("nvmlDeviceGetFieldValues", 1, &instant) && instant.result == kSuccess;
    return known ? Json(instant.value / 1000.0) : watts("nvmlDeviceGetPowerUsage");
  }

  [[nodiscard]] const char* state(bool answered) const {
    if (lost_) return "lost";
    if (answered) return "ok";
    return failed_ ? "silent" : "unknown";
  }

 private:
  Handle handle_ = nullptr;
  bool lost_ = false;
  bool failed_ = false;
};

}  // namespace

std::string driver_version() {
  std::array<char, 80> text{};
  const int result = library().call("nvmlSystemGetDriverVersion", text.data(), static_cast<unsigned>(text.size()));
  return result == kSuccess ? text.data() : "";
}

unsigned device_count() {
  unsigned count = 0;
  return library().call("nvmlDeviceGetCount_v2", &count) == kSuccess ? count : 0;
}

Json settings(const std::string& uuid) {
  static constexpr std::array kDriverModels = {"WDDM", "TCC", "MCDM"};
  Queries card(uuid);
  unsigned lowest = 0;
  unsigned highest = 0;
  unsigned model = 0;
  unsigned pending_model = 0;
  const bool has_range = card.ask("nvmlDeviceGetPowerManagementLimitConstraints", &lowest, &highest);
  const bool has_model = card.ask("nvmlDeviceGetDriverModel_v2", &model, &pending_model) ||
                         card.ask("nvmlDeviceGetDriverModel", &model, &pending_model);
  return {{"smi_index", card.number("nvmlDeviceGetIndex")},
          {"power_limit_w", card.power_limit()},
          {"power_default_w", card.watts("nvmlDeviceGetPowerManagementDefaultLimit")},
          {"power_min_w", has_range ? Json(lowest / 1000.0) : Json()},
          {"power_max_w", has_range ? Json(highest / 1000.0) : Json()},
          {"clock_max_mhz", card.number("nvmlDeviceGetMaxClockInfo", kGraphicsClock)},
          {"memory_clock_max_mhz", card.number("nvmlDeviceGetMaxClockInfo", kMemoryClock)},
          {"clock_offset_mhz", card.clock_offset(kGraphicsClock)},
          {"memory_clock_offset_mhz", card.clock_offset(kMemoryClock)},
          {"pcie_max_generation", card.number("nvmlDeviceGetMaxPcieLinkGeneration")},
          {"pcie_max_width", card.number("nvmlDeviceGetMaxPcieLinkWidth")},
          {"driver_model", has_model && model < kDriverModels.size() ? Json(kDriverModels.at(model)) : Json()}};
}

Json sample(const std::string& uuid) {
  Queries card(uuid);
  Memory memory{};
  const bool has_memory = card.ask("nvmlDeviceGetMemoryInfo", &memory);
  Json values = {{"power_w", card.power()},
                 {"temperature_c", card.temperature()},
                 {"clock_mhz", card.number("nvmlDeviceGetClockInfo", kGraphicsClock)},
                 {"memory_clock_mhz", card.number("nvmlDeviceGetClockInfo", kMemoryClock)},
                 {"memory_mib", has_memory ? Json(memory.used >> 20U) : Json()},
                 {"memory_free_mib", has_memory ? Json(memory.free >> 20U) : Json()},
                 {"throttle", card.number<std::uint64_t>("nvmlDeviceGetCurrentClocksEventReasons")},
                 {"pcie_generation", card.number("nvmlDeviceGetCurrPcieLinkGeneration")},
                 {"pcie_width", card.number("nvmlDeviceGetCurrPcieLinkWidth")},
                 {"pcie_replays", card.number("nvmlDeviceGetPcieReplayCounter")}};
  // The driver can answer for memory from its own books; these three come from the card.
  const bool answered =
      values["power_w"].is_number() || values["temperature_c"].is_number() || values["clock_mhz"].is_number();
  values["state"] = card.state(answered);
  return values;
}

}  // namespace keel::nvml
