#include "safety/clock.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <mutex>
#include <random>

namespace keel::safety {

namespace chrono = std::chrono;

double now() {
  const auto elapsed = chrono::floor<chrono::microseconds>(chrono::system_clock::now().time_since_epoch());
  return chrono::duration<double>(elapsed).count();
}

std::string format_time(double seconds) {
  constexpr double kYear9999 = 2.5e11;
  const chrono::sys_time<chrono::milliseconds> time(
      chrono::milliseconds(std::llround(std::clamp(seconds, 0.0, kYear9999) * 1000)));
  const auto day = chrono::floor<chrono::days>(time);
  const chrono::year_month_day date(day);
  const chrono::hh_mm_ss clock(time - day);
  return fmt::format("{}-{:02}-{:02} {:02}:{:02}:{:02}.{:03}", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()), clock.hours().count(),
                     clock.minutes().count(), clock.seconds().count(), clock.subseconds().count());
}

std::string new_id() {
  static std::mutex mutex;
  static double last = 0;
  const std::scoped_lock lock(mutex);
  last = std::max(now(), last + 0.002);
  std::string stamp = format_time(last);
  std::erase_if(stamp, [](char c) { return c == '-' || c == ':' || c == '.'; });
  std::ranges::replace(stamp, ' ', '-');
  return stamp + "-" + process_name();
}

const std::string& process_name() {
  static const std::string kName = fmt::format("{:08x}", std::random_device()());
  return kName;
}

}  // namespace keel::safety
