// An NVML for the cards of the fake driver. Like a GeForce, they leave some questions unanswered.
#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>

#include "scenario.h"

namespace {

using Handle = std::intptr_t;  // The CUDA index plus one.

// The file grows with each reboot, which no process survives.
std::uintmax_t boots() {
  std::error_code none_yet;
  return std::filesystem::file_size(keel::fake::folder() / "boots", none_yet);
}

int answer(Handle handle, unsigned* result, unsigned value) {
  const int device = static_cast<int>(handle - 1);
  static const auto kBoot = boots();
  if (boots() != kBoot || keel::fake::is("crashing", device)) std::_Exit(139);
  while (keel::fake::is("hanging", device) && boots() == kBoot)
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  if (keel::fake::is("silent", device)) return 999;
  if (keel::fake::is("lost", device)) return 15;
  if (keel::fake::is("mute", device)) return 3;
  *result = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(keel::fake::machine().at("cards").size());
  return 0;
}

int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  std::strncpy(text, keel::fake::machine().at("driver").get<std::string>().c_str(), size - 1);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  const std::string start = "GPU-abababab-abab-abab-abab-ababababab";
  if (!std::string(uuid).starts_with(start)) return 6;
  *handle = std::stoi(uuid + start.size()) + 1;
  return keel::fake::is("lost", static_cast<int>(*handle - 1)) ? 15 : 0;
}

int nvmlDeviceGetPowerUsage(Handle card, unsigned* milliwatts) { return answer(card, milliwatts, 140'000); }
int nvmlDeviceGetEnforcedPowerLimit(Handle card, unsigned* milliwatts) { return answer(card, milliwatts, 115'000); }
int nvmlDeviceGetPowerManagementDefaultLimit(Handle card, unsigned* limit) { return answer(card, limit, 180'000); }
int nvmlDeviceGetClockInfo(Handle card, int /*clock*/, unsigned* mhz) { return answer(card, mhz, 2700); }
int nvmlDeviceGetCurrPcieLinkGeneration(Handle card, unsigned* generation) { return answer(card, generation, 5); }
int nvmlDeviceGetPcieReplayCounter(Handle /*card*/, unsigned* /*count*/) { return 3; }

// In the other order than CUDA's.
int nvmlDeviceGetIndex(Handle card, unsigned* index) {
  return answer(card, index, static_cast<unsigned>(keel::fake::machine().at("cards").size() - card));
}

int nvmlDeviceGetPowerManagementLimit(Handle card, unsigned* milliwatts) {
  return keel::fake::is("laptop", static_cast<int>(card - 1)) ? 3 : answer(card, milliwatts, 180'000);
}

int nvmlDeviceGetTemperature(Handle card, int /*sensor*/, unsigned* celsius) {
  return keel::fake::is("old-nvml", static_cast<int>(card - 1)) ? answer(card, celsius, 78) : 13;
}

int nvmlDeviceGetTemperatureV(Handle card, unsigned* version_sensor_celsius) {
  if (keel::fake::is("old-nvml", static_cast<int>(card - 1))) return 13;
  return version_sensor_celsius[0] == 0x100000c ? answer(card, &version_sensor_celsius[2], 79) : 25;
}

int nvmlDeviceGetPowerManagementLimitConstraints(Handle card, unsigned* lowest, unsigned* highest) {
  answer(card, lowest, 150'000);
  return answer(card, highest, 198'000);
}

int nvmlDeviceGetDriverModel(Handle card, unsigned* model, unsigned* /*pending*/) { return answer(card, model, 0); }

int nvmlDeviceGetCurrentClocksEventReasons(Handle card, std::uint64_t* reasons) {
  unsigned power_cap = 0;
  const int result = answer(card, &power_cap, 4);
  *reasons = power_cap;
  return result;
}

int nvmlDeviceGetMemoryInfo(Handle card, std::uint64_t* total_free_used) {
  unsigned gibibytes = 0;
  const int result = answer(card, &gibibytes, 9);
  total_free_used[1] = std::uint64_t{16 - gibibytes} << 30U;
  total_free_used[2] = std::uint64_t{gibibytes} << 30U;
  return result;
}
}
// NOLINTEND(readability-identifier-naming)
