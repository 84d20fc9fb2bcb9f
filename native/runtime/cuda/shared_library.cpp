#include "runtime/cuda/shared_library.h"

#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace keel {

#ifdef _WIN32

SharedLibrary::SharedLibrary(const std::filesystem::path& path) : handle_(LoadLibraryW(path.c_str())) {
  if (handle_ == nullptr) {
    const DWORD code = GetLastError();
    const std::u8string name = path.u8string();
    throw std::runtime_error(std::string(name.begin(), name.end()) + ": Windows error " + std::to_string(code));
  }
}

void* SharedLibrary::address(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

#else

SharedLibrary::SharedLibrary(const std::filesystem::path& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
  if (handle_ == nullptr) throw std::runtime_error(dlerror());
}

void* SharedLibrary::address(const char* name) const { return dlsym(handle_, name); }

#endif

}  // namespace keel
