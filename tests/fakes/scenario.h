// The machine that the fakes play, from gpu.json in the folder that KEEL_FAKE_GPU names. See fake_gpu.py.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace keel::fake {

inline std::filesystem::path folder() {
#ifdef _WIN32
  return _wgetenv(L"KEEL_FAKE_GPU");
#else
  return std::getenv("KEEL_FAKE_GPU");
#endif
}

inline const nlohmann::json& machine() {
  static const auto* const kMachine = new nlohmann::json(nlohmann::json::parse(std::ifstream(folder() / "gpu.json")));
  return *kMachine;
}

inline const nlohmann::json& card(int device) { return machine().at("cards").at(device); }

// A condition such as "lost" is a file, so that it can change while processes run, and holds for all of them.
inline std::filesystem::path condition(const std::string& name, int device) {
  return folder() / (name + "-" + std::to_string(device));
}

inline bool is(const std::string& name, int device) { return std::filesystem::exists(condition(name, device)); }

}  // namespace keel::fake
