#include "safety/store.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "safety/clock.h"
#include "safety/platform.h"

namespace keel::safety {

namespace fs = std::filesystem;

namespace {

std::string folder_of(const std::string& name) { return name.substr(0, name.find('/')); }

}  // namespace

std::string utf8(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

bool from_newer_keel(const Json& value) { return number_of(value, "version") > kStateVersion; }

fs::path Store::prepare(const std::string& name) const {
  std::error_code ignored;  // Opening the file then fails, and says why.
  fs::create_directories(path(name).parent_path(), ignored);
  return path(name);
}

bool Store::exists(const std::string& name) const {
  std::error_code ignored;
  return fs::status(path(name), ignored).type() != fs::file_type::not_found;
}

bool Store::check_readable(const std::string& folder) {
  std::error_code error, ignored;
  const fs::directory_iterator files(path(folder), error);
  const bool readable = !error || !exists(folder) || fs::is_regular_file(path(folder), ignored);
  set_problem(folder + "/",
              readable ? "" : fmt::format("Keel cannot read {}: {}.", utf8(path(folder)), error.message()));
  return readable;
}

void Store::check_writable(const std::string& folder) {
  const fs::path trial = prepare(folder + "/trial.json." + process_name());
  if (!std::ofstream(trial)) cannot_write(folder, std::generic_category().message(errno));
  std::error_code ignored;
  fs::remove(trial, ignored);
}

std::vector<std::string> Store::list(const std::string& folder, const std::string& extension) const {
  std::vector<std::string> stems;
  std::error_code error;
  for (fs::directory_iterator file(path(folder), error), end; !error && file != end; file.increment(error)) {
    const std::string stem = utf8(file->path().stem());
    const bool ours = stem.find_first_not_of("0123456789abcdefGPU-_.") == std::string::npos;
    if (ours && file->path().extension() == extension) stems.push_back(stem);
  }
  std::ranges::sort(stems);
  return stems;
}

Json Store::parse(const std::string& name) const {
  std::ostringstream text;
  text << std::ifstream(path(name), std::ios::binary).rdbuf();
  return Json::parse(text.str(), nullptr, false);
}

Json Store::read(const std::string& name) {
  Json value = parse(name);
  const bool usable = number_of(value, "version") == kStateVersion;
  if (from_newer_keel(value)) {
    set_problem(name, fmt::format("{} was written by a newer Keel, so it is ignored.", utf8(path(name))));
  } else if (usable || !exists(name)) {
    set_problem(name, "");
  } else {
    report_damage(name);
  }
  return usable ? value : Json();
}

bool Store::write(const std::string& name, Json value) {
  if (is_newer(name)) return false;
  value["version"] = kStateVersion;
  const fs::path draft = prepare(name + "." + process_name());
  try {
    std::ofstream file(draft, std::ios::binary);
    file << dump(value) << '\n';
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category());
    replace_durably(draft, path(name));
  } catch (const std::system_error& error) {
    cannot_write(name, error.code().message());
    std::error_code ignored;
    fs::remove(draft, ignored);
    return false;
  }
  set_problem(name, "");
  set_problem(folder_of(name), "");
  return true;
}

bool Store::remove(const std::string& name) {
  if (!exists(name)) return true;
  if (is_newer(name)) return false;
  std::error_code error;
  fs::remove(path(name), error);
  set_problem(name, error ? fmt::format("Keel cannot remove {}: {}.", utf8(path(name)), error.message()) : "");
  return !error;
}

void Store::leave_empty(const std::string& name) const {
  std::ofstream(prepare(name)).close();
  sync_file(path(name));
  sync_file(path(folder_of(name)));
}

bool Store::is_empty(const std::string& name) const {
  std::error_code ignored;
  return fs::file_size(path(name), ignored) == 0;
}

void Store::cannot_write(const std::string& name, const std::string& reason) {
  set_problem(
      folder_of(name),
      fmt::format(
          "Keel cannot write to {}: {}. Renders go on, but self-test results and the details of a crash may not be "
          "kept. Free some space, or set KEEL_HOME to a writable folder.",
          utf8(path(folder_of(name))), reason));
}

void Store::report_damage(const std::string& name) {
  set_problem(name, fmt::format("{} is damaged or unreadable.", utf8(path(name))));
}

void Store::set_problem(const std::string& subject, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (text.empty()) {
    problems_.erase(subject);
  } else {
    problems_[subject] = text;
  }
}

std::vector<std::string> Store::problems() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> texts;
  texts.reserve(problems_.size());
  for (const auto& [subject, text] : problems_) texts.push_back(text);
  return texts;
}

}  // namespace keel::safety
