#include "safety/supervisor.h"

#include <spdlog/fmt/fmt.h>

#include "safety/clock.h"
#include "safety/probe.h"

namespace keel::safety {
namespace {

constexpr int kUnknownError = 999;  // What CUDA says of a lost card.

bool is_card(int device) { return device >= 0 && static_cast<std::size_t>(device) < cards().size(); }
const Card& card(int device) { return cards().at(static_cast<std::size_t>(device)); }

// The fatal error that the device's context has met, or 0.
int fatal_error_of(int device) {
  try {
    driver().check_context(device);
  } catch (const CudaError& error) {
    if (error.fatal()) return error.code();
  }
  return 0;
}

}  // namespace

Supervisor::Supervisor(const std::filesystem::path& home, int utc_offset)
    : store_(home), incidents_(store_), utc_offset_(utc_offset) {}

std::shared_ptr<Render> Supervisor::running() {
  const std::scoped_lock lock(mutex_);
  return render_;
}

Verdicts& Supervisor::verdicts(int device) {
  return verdicts_.try_emplace(device, store_, card(device), driver_version_).first->second;
}

const Json& Supervisor::safe_mode(int device) { return incidents_.safe_mode(card(device).info.uuid); }

void Supervisor::observe(const Json& readings) {
  const std::scoped_lock lock(mutex_);
  readings_ = readings;
  driver_version_ = text_of(readings, "driver", driver_version_);
}

Json Supervisor::abandoned() {
  const std::scoped_lock lock(mutex_);
  return incidents_.abandoned();
}

void Supervisor::refresh(const std::map<std::string, bool>& orderly) {
  const std::scoped_lock lock(mutex_);
  refreshed_ = true;
  incidents_.refresh();
  for (const auto& [id, in_order] : orderly) {
    for (const Json& incident : incidents_.recover(id, readings_, in_order)) {
      if (field(incident, "safe_mode") != true) news_.push_back(incident);
    }
  }
  if (!orderly.empty()) incidents_.refresh();
  cleared_.clear();
  for (auto& [device, known] : verdicts_) known.refresh();
}

std::optional<Refusal> Supervisor::refusal(int device, const std::string& kernel, Guard guard) {
  const std::scoped_lock lock(mutex_);
  if (cleared_[device].contains(kernel)) return {};
  if (faults_.contains(device)) return Refusal(Obstacle::kFaulted, "");
  if (!refreshed_) return Refusal(Obstacle::kNeedsRefresh, "");
  if (!is_card(device)) {
    if (kernel.empty()) return {};
    return Refusal(Obstacle::kRefused, fmt::format("the NVIDIA driver does not list a GPU {}", device));
  }
  const bool in_safe_mode = !safe_mode(device).is_null();
  if (in_safe_mode && guard.safe_mode) return Refusal(Obstacle::kSafeMode, "");
  const std::string reason = kernel.empty() ? "" : verdicts(device).refusal(kernel);
  if (reason.empty()) {
    if (!in_safe_mode) cleared_[device].insert(kernel);
    return {};
  }
  if (guard.self_test)
    return Refusal(verdicts(device).due().empty() ? Obstacle::kRefused : Obstacle::kNeedsTest, reason);
  if (render_) forced_.insert(reason);
  return {};
}

void Supervisor::note_call(AttentionCall call) {
  const std::scoped_lock lock(mutex_);
  if (call.device && call.kernel && !first_int8_.contains(*call.device)) {
    first_int8_[*call.device] = {{"by", whose(call)}, {"time", now()}};
  }
  if (render_) render_->note_call(std::move(call));
}

void Supervisor::note_fault(int device, int code) {
  if (!is_card(device)) return;
  const std::scoped_lock lock(mutex_);
  if (render_) {
    const Json header = render_->header();
    const bool again = faults_.contains(device) && faults_[device].time < header["time"].get<double>();
    render_->note_fault(device, code, again);
    record_fault(header, device, code, render_->location());
    return;
  }
  Json header = make_header("call from Python", describe_cards(readings_), utc_offset_);
  if (first_int8_.contains(device)) header["devices"][device]["int8"] = first_int8_[device];
  record_fault(header, device, header["devices"][device]["state"] == "lost" ? 0 : code, {});
}

void Supervisor::check_contexts() {
  for (const Card& each : cards()) {
    if (const int code = fatal_error_of(each.index)) note_fault(each.index, code);
  }
}

void Supervisor::record_fault(const Json& header, int device, int code, const Location& location) {
  const std::scoped_lock lock(mutex_);
  cleared_.clear();
  const auto [fault, first] = faults_.try_emplace(device, Fault{code, now()});
  if (code == 0) fault->second.code = 0;
  // Work that began on a device that was already down is no new incident.
  if (fault->second.time < header["time"].get<double>() && !first) return;
  incidents_.add(header, header["devices"][device],
                 {code == 0 ? "device_lost" : "fatal_error", code == 0 ? "" : fmt::format("CUDA error {}", code),
                  location, now()});
}

void Supervisor::add_samples(Render& render, const Json& readings, std::optional<double> at) {
  for (const Card& each : cards()) {
    const Health health = render.add_sample(each.index, reading_of(readings, each.info.uuid), at);
    if (health == Health::kNoConcern) continue;
    // NVML can fail, hang or crash while the card works. Only CUDA can turn that into a loss.
    if (health == Health::kUnanswering) {
      if (fatal_error_of(each.index) != kUnknownError) continue;
      render.add_sample(each.index, {{"state", "lost"}}, at);
    }
    record_fault(render.header(), each.index, 0, render.location());
  }
}

std::vector<std::string> Supervisor::due_for_test(int device, bool asked) {
  const std::scoped_lock lock(mutex_);
  if (!is_card(device) || faults_.contains(device) || (!asked && !safe_mode(device).is_null())) return {};
  return verdicts(device).due();
}

void Supervisor::begin_self_test(int device) {
  const std::scoped_lock lock(mutex_);
  self_test_header_ = make_header("self-test", describe_cards(readings_), utc_offset_);
  self_test_header_["devices"][device]["int8"] = {{"by", "Keel's self-test"}, {"time", now()}};
  self_test_marker_.emplace(store_, self_test_header_);
  if (render_) render_->note("self_test", "started", now(), device);
}

void Supervisor::end_self_test(int device, const Json& reports, const std::string& ending) {
  const std::scoped_lock lock(mutex_);
  if (!self_test_marker_) return;
  const bool lost = reading_of(readings_, card(device).info.uuid)["state"] == "lost";
  if (lost && self_test_header_["devices"][device]["state"] == "ok") record_fault(self_test_header_, device, 0, {});
  cleared_.clear();
  verdicts(device).conclude(reports, ending);
  self_test_marker_.reset();
  if (render_) render_->note("self_test", ending.empty() ? "ended" : ending, now(), device);
}

void Supervisor::forget_verdicts(int device) {
  const std::scoped_lock lock(mutex_);
  cleared_.clear();
  verdicts(device).forget();
}

std::shared_ptr<Render> Supervisor::begin_render(const std::string& activity) {
  const std::scoped_lock lock(mutex_);
  end_render();
  Json header = make_header(activity, describe_cards(readings_), utc_offset_);
  for (Json& device : header["devices"]) {
    if (first_int8_.contains(device["index"])) device["earlier_int8"] = first_int8_[device["index"]];
  }
  old_news_ = std::exchange(news_, {});
  prune_records(store_, incidents_.records_in_use());
  forced_.clear();
  render_ = std::make_shared<Render>(store_, std::move(header));
  if (self_test_marker_) render_->note("self_test", "running", now());
  return render_;
}

void Supervisor::note_unobserved(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!render_) return;
  render_->note_unobserved(cause);
  incidents_.amend(render_->header());
}

void Supervisor::end_render() {
  const std::scoped_lock lock(mutex_);
  if (!render_) return;
  render_->finish();
  last_render_ = std::exchange(render_, nullptr);
}

Json Supervisor::status() {
  const std::scoped_lock lock(mutex_);
  Json faults = Json::array(), held = Json::array(), news = old_news_;
  for (const Card& each : cards()) {
    const auto fault = faults_.find(each.index);
    faults.push_back(fault == faults_.end()
                         ? Json()
                         : Json{{"index", each.index}, {"name", each.info.name}, {"code", fault->second.code}});
    held.push_back(safe_mode(each.index));
  }
  for (const Json& incident : news_) news.push_back(incident);
  return {{"faults", faults},
          {"safe_mode", held},
          {"news", news},
          {"forced", forced_},
          {"incidents", incidents_.all()},
          {"problems", store_.problems()}};
}

Json Supervisor::usage() {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Render> render = render_ ? render_ : last_render_;
  return render ? render->usage() : Json();
}

Json Supervisor::hardware() {
  const std::scoped_lock lock(mutex_);
  store_.check_writable("markers");
  Json devices = describe_cards(readings_);
  for (const Card& each : cards()) {
    devices[each.index].update({{"kernels", verdicts(each.index).table()}, {"unsupported", each.unsupported}});
  }
  return {{"driver", describe_driver(driver_version_)}, {"devices", devices}};
}

int Supervisor::reset() {
  const std::scoped_lock lock(mutex_);
  const int lifted = incidents_.lift();
  Verdicts::forget_stored(store_);
  for (auto& [device, known] : verdicts_) known.forget();
  news_.clear();
  old_news_.clear();
  refresh({});
  return lifted;
}

}  // namespace keel::safety
