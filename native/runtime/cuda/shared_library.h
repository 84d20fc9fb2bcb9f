// A library that is found at run time, so that the module imports without it.
#pragma once

#include <filesystem>

namespace keel {

// Stays loaded until the process ends: drivers run threads of their own and cannot be unloaded safely.
class SharedLibrary {
 public:
  // Takes a path or a bare file name. Throws std::runtime_error with the system's reason.
  explicit SharedLibrary(const std::filesystem::path& path);

  // The exported function of type `Fn`, or null.
  template <typename Fn>
  [[nodiscard]] Fn* symbol(const char* name) const {
    return reinterpret_cast<Fn*>(address(name));
  }

 private:
  [[nodiscard]] void* address(const char* name) const;

  void* handle_;
};

}  // namespace keel
