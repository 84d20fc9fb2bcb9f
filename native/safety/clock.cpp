#include "safety/clock.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <random>

namespace keel::safety {

namespace chrono = std::chrono;

double now() {
  const auto elapsed = chrono::floor<chrono::microseconds>(chrono::system_clock::now().time_since_epoch());
  return chrono::duration<double>(elapsed).count();
}

std::string new_id() {
  static std::mutex mutex;
  static chrono::sys_time<chrono::milliseconds> last;
  const std::scoped_lock lock(mutex);
  last = std::max(chrono::floor<chrono::milliseconds>(chrono::system_clock::now()), last + chrono::milliseconds(1));
  const auto day = chrono::floor<chrono::days>(last);
  const chrono::year_month_day date(day);
  const chrono::hh_mm_ss clock(last - day);
  return fmt::format("{}{:02}{:02}-{:02}{:02}{:02}{:03}-{}", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()), clock.hours().count(),
                     clock.minutes().count(), clock.seconds().count(), clock.subseconds().count(), process_name());
}

const std::string& process_name() {
  static const std::string kName = fmt::format("{:08x}", std::random_device()());
  return kName;
}

}  // namespace keel::safety
