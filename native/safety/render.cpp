#include "safety/render.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <chrono>

#include "safety/clock.h"
#include "safety/monitor.h"

namespace keel::safety {
namespace {

constexpr std::size_t kMostReasons = 50;

}  // namespace

std::string whose(const AttentionCall& call) {
  return call.kernel == call.backend ? call.backend : "Keel's " + call.kernel.value_or("");
}

Render::Render(Store& store, Json header)
    : header_(std::move(header)), marker_(std::in_place, store, header_), record_(store, header_) {
  for (const Json& device : header_["devices"]) {
    if (device["state"] == "ok") unanswered_[device["index"]] = 0;
  }
}

void Render::note(const std::string& type, const std::string& text, double time, std::optional<int> device) {
  Json entry = {{"type", type}, {"time", time}, {"text", text}};
  if (device) entry["device"] = *device;
  record_.write(entry);
}

void Render::note_node(const std::string& label) {
  note("node", label, now());
  const std::scoped_lock lock(mutex_);
  location_ = {label, false};
  backends_in_node_.clear();
}

void Render::note_call(AttentionCall call) {
  const std::scoped_lock lock(mutex_);
  ++call_count_;
  peak_scratch_bytes_ = std::max(peak_scratch_bytes_, call.scratch_bytes);
  ++calls_[call.backend];
  if (backends_in_node_.insert(call.backend).second) {
    location_.observed = true;
    note("attention", fmt::format("{}, shape {}", call.backend, dump(call.shape)), now(), call.device);
  }
  if (call.kernel) ++kernels_[*call.kernel];
  if (call.fallback_reason) {
    const bool room = fallbacks_.size() < kMostReasons || fallbacks_.contains(*call.fallback_reason);
    ++fallbacks_[room ? *call.fallback_reason : "other reasons"];
  }
  if (call.device && call.kernel && devices_with_int8_.insert(*call.device).second) {
    const double time = now();
    const std::string by = whose(call);
    for (Json& device : header_["devices"]) {
      if (device["index"] == *call.device) device["int8"] = {{"by", by}, {"time", time}};
    }
    if (marker_) marker_->update(header_);
    record_.set_header(header_);
    note("int8", by, time, call.device);
    record_.sync();
  }
  last_call_ = std::move(call);
}

void Render::note_unobserved(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (unobserved_.size() >= kMostReasons || !unobserved_.insert(cause).second) return;
  header_.emplace("unobserved", cause);
  if (marker_) marker_->update(header_);
  record_.set_header(header_);
  note("unobserved", cause, now());
  record_.sync();
}

void Render::note_fault(int device, int code, bool again) {
  const std::scoped_lock lock(mutex_);
  failed_ = true;
  if (!faulted_.insert(device).second) return;
  record_.write({{"type", "fatal"},
                 {"time", now()},
                 {"text", fmt::format("CUDA error {}", code)},
                 {"device", device},
                 {"again", again}});
}

void Render::note_failure() {
  const std::scoped_lock lock(mutex_);
  failed_ = true;
}

Health Render::add_sample(int device, Json sample, std::optional<double> at) {
  const std::string state = text_of(sample, "state");
  std::unique_lock lock(mutex_);
  sample.update({{"type", "sample"},
                 {"time", at.value_or(number_of(sample, "time").value_or(now()))},
                 {"device", device},
                 {"node", location_.node},
                 {"calls", call_count_},
                 {"backend", last_call_.backend},
                 {"shape", last_call_.shape}});
  Health health = state == "lost" ? Health::kLost : Health::kNoConcern;
  if (state == "ok") {
    unanswered_[device] = 0;
  } else if (state != "lost" && unanswered_.contains(device) && ++unanswered_[device] % kUnansweredSamples == 0) {
    health = Health::kUnanswering;
  }
  lock.unlock();
  record_.write(sample);
  return health;
}

bool Render::await_sample() {
  record_.sync();
  std::unique_lock lock(mutex_);
  const auto over = [&] { return stop_time_ && *stop_time_ <= sample_time_; };
  if (!finished_.wait_for(lock, std::chrono::duration<double>(kSampleSeconds), over)) {
    sample_time_ = now();
    return true;
  }
  record_.close();
  return false;
}

void Render::finish() {
  const Json counts = usage();
  const std::scoped_lock lock(mutex_);
  record_.write({{"type", "end"}, {"time", now()}, {"text", failed_ ? "with an error" : ""}, {"usage", counts}});
  marker_.reset();
  stop_time_ = failed_ ? now() + kAftermathSeconds : 0;
  finished_.notify_all();
}

void Render::stop_sampling() {
  const std::scoped_lock lock(mutex_);
  stop_time_ = 0;
  finished_.notify_all();
}

Json Render::header() {
  const std::scoped_lock lock(mutex_);
  return header_;
}

Location Render::location() {
  const std::scoped_lock lock(mutex_);
  return location_;
}

Json Render::usage() {
  const std::scoped_lock lock(mutex_);
  return {{"calls", calls_},
          {"kernels", kernels_},
          {"fallbacks", fallbacks_},
          {"peak_scratch_bytes", peak_scratch_bytes_},
          {"unobserved", unobserved_}};
}

}  // namespace keel::safety
