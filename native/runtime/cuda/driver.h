// The one interface to the CUDA driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace keel {

// Driver handles, kept opaque so that only the real driver's source includes cuda.h.
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;

// A failed driver call. `code` is its CUresult.
class CudaError : public std::runtime_error {
 public:
  CudaError(int code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] int code() const { return code_; }
  [[nodiscard]] bool out_of_memory() const;
  // Whether the process must restart before CUDA works again.
  [[nodiscard]] bool fatal() const;

 private:
  int code_;
};

struct DeviceInfo {
  std::string name;
  std::string uuid;    // As NVML spells it: "GPU-xxxxxxxx-...".
  int capability = 0;  // 10 * major + minor.
  int multiprocessors = 0;
  int clock_khz = 0;
  int shared_bytes_per_block = 0;  // With the opt-in.
  std::uint64_t memory_bytes = 0;
  bool watchdog = false;
};

struct LaunchShape {
  std::uint32_t blocks = 0;
  std::uint32_t threads = 0;
  std::uint32_t shared_bytes = 0;
  bool early = false;  // May start before the launch ahead of it ends. See kernels/ptx/launch.cuh.
};

// Every method but the first three throws CudaError on failure.
class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  // Why CUDA cannot be used here, or empty. With a reason, there are no devices.
  virtual std::string absence() = 0;
  // The CUDA version that the driver supports, as 1000 * major + 10 * minor. 0 without a driver.
  virtual int version() = 0;
  virtual int device_count() = 0;
  // Creates no context.
  virtual DeviceInfo device_info(int device) = 0;

  // Throws the sticky error that the device's primary context has met, if any. It neither waits nor creates a context.
  virtual void check_context(int device) = 0;

  // Makes the device's primary context current on this thread, until the matching `leave`.
  virtual void enter(int device) = 0;
  virtual void leave() noexcept = 0;

  virtual Module load_module(const void* image) = 0;
  // Looks a kernel up, loads its code and allows it `shared_bytes` of dynamic shared memory.
  virtual Function load_function(Module module, const std::string& name, std::uint32_t shared_bytes) = 0;
  // Every kernel takes one struct by value.
  virtual void launch(Function function, LaunchShape shape, Stream stream, std::span<const std::byte> params) = 0;

  // For work without torch. The copies are synchronous, on the default stream.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void deallocate(void* memory) noexcept = 0;
  virtual void upload(void* destination, const void* source, std::size_t bytes) = 0;
  virtual void download(void* destination, const void* source, std::size_t bytes) = 0;
};

// The process's driver.
Driver& driver();

// Works on one device and leaves the thread's current device as it was.
class DeviceScope {
 public:
  DeviceScope(Driver& cuda, int device) : cuda_(cuda) { cuda_.enter(device); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { cuda_.leave(); }

 private:
  Driver& cuda_;
};

}  // namespace keel
