// The state folder. Each fact has a file of its own, replaced whole, so processes never edit one together.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "safety/json.h"

namespace keel::safety {

inline constexpr int kStateVersion = 1;

std::string utf8(const std::filesystem::path& path);
bool from_newer_keel(const Json& value);

// Names are relative and ASCII, such as "markers/x.json". Nothing throws: trouble goes to `problems`.
class Store {
 public:
  explicit Store(std::filesystem::path home) : home_(std::move(home)) {}

  [[nodiscard]] std::filesystem::path path(const std::string& name) const { return (home_ / name).make_preferred(); }
  // The same, after creating its folder.
  [[nodiscard]] std::filesystem::path prepare(const std::string& name) const;
  // Also true if that cannot be found out.
  [[nodiscard]] bool exists(const std::string& name) const;
  // The sorted stems of the files in `folder` that end in `extension`.
  [[nodiscard]] std::vector<std::string> list(const std::string& folder, const std::string& extension) const;

  [[nodiscard]] bool is_newer(const std::string& name) const { return from_newer_keel(parse(name)); }
  // False for a folder that is there, or may be, and cannot be listed.
  bool check_readable(const std::string& folder);
  void check_writable(const std::string& folder);

  // Null if the file is missing, damaged or from a newer Keel.
  Json read(const std::string& name);
  // Adds the version. Like `remove`, it leaves a newer Keel's file alone.
  bool write(const std::string& name, Json value);
  bool remove(const std::string& name);
  // An empty file takes no room, so even a full disk can keep word that something happened.
  void leave_empty(const std::string& name) const;
  [[nodiscard]] bool is_empty(const std::string& name) const;

  void cannot_write(const std::string& name, const std::string& reason);
  void report_damage(const std::string& name);
  std::vector<std::string> problems();

 private:
  [[nodiscard]] Json parse(const std::string& name) const;
  // An empty text withdraws the problem.
  void set_problem(const std::string& subject, const std::string& text);

  std::filesystem::path home_;
  std::mutex mutex_;
  std::map<std::string, std::string> problems_;
};

}  // namespace keel::safety
