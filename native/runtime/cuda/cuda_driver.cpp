// The real CUDA driver, resolved at run time.
#include <cuda.h>
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/shared_library.h"

// cuda.h renames functions to their current version (cuMemAlloc is cuMemAlloc_v2), so a name is expanded, then quoted.
#define KEEL_QUOTE(name) #name
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration.
#define KEEL_ENTRY(member, name) decltype(name)* member = require<decltype(name)>(library, KEEL_QUOTE(name))

namespace keel {
namespace {

#ifdef _WIN32
constexpr const char* kLibraryName = "nvcuda.dll";
#else
constexpr const char* kLibraryName = "libcuda.so.1";
#endif

template <typename Fn>
Fn* require(const SharedLibrary& library, const char* name) {
  Fn* function = library.symbol<Fn>(name);
  if (function == nullptr) throw std::runtime_error(fmt::format("the driver is too old to have {}", name));
  return function;
}

struct Api {
  SharedLibrary library{kLibraryName};
  KEEL_ENTRY(init, cuInit);
  KEEL_ENTRY(version, cuDriverGetVersion);
  KEEL_ENTRY(error_name, cuGetErrorName);
  KEEL_ENTRY(error_text, cuGetErrorString);
  KEEL_ENTRY(device_count, cuDeviceGetCount);
  KEEL_ENTRY(device, cuDeviceGet);
  KEEL_ENTRY(device_name, cuDeviceGetName);
  KEEL_ENTRY(device_uuid, cuDeviceGetUuid);
  KEEL_ENTRY(device_memory, cuDeviceTotalMem);
  KEEL_ENTRY(device_attribute, cuDeviceGetAttribute);
  KEEL_ENTRY(retain_context, cuDevicePrimaryCtxRetain);
  KEEL_ENTRY(context_state, cuDevicePrimaryCtxGetState);
  KEEL_ENTRY(memory_info, cuMemGetInfo);
  KEEL_ENTRY(push_context, cuCtxPushCurrent);
  KEEL_ENTRY(pop_context, cuCtxPopCurrent);
  KEEL_ENTRY(load_module, cuModuleLoadData);
  KEEL_ENTRY(get_function, cuModuleGetFunction);
  KEEL_ENTRY(set_attribute, cuFuncSetAttribute);
  KEEL_ENTRY(launch, cuLaunchKernelEx);
  KEEL_ENTRY(allocate, cuMemAlloc);
  KEEL_ENTRY(deallocate, cuMemFree);
  KEEL_ENTRY(upload, cuMemcpyHtoD);
  KEEL_ENTRY(download, cuMemcpyDtoH);
};

std::string spell(const CUuuid& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

class CudaDriver final : public Driver {
 public:
  CudaDriver() {
    try {
      api_ = std::make_unique<Api>();
      check(api_->version(&version_));
      check(api_->init(0));
      check(api_->device_count(&device_count_));
    } catch (const CudaError& error) {
      absence_ = fmt::format("the NVIDIA driver cannot start ({})", error.what());
    } catch (const std::runtime_error& error) {
      absence_ = fmt::format("no usable NVIDIA driver is installed ({})", error.what());
    }
  }

  std::string absence() override { return absence_; }
  int version() override { return version_; }
  int device_count() override { return device_count_; }

  DeviceInfo device_info(int device) override {
    const CUdevice card = handle(device);
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      check(api_->device_attribute(&value, which, card));
      return value;
    };
    std::array<char, 256> name{};
    CUuuid uuid{};
    std::size_t memory = 0;
    check(api_->device_name(name.data(), static_cast<int>(name.size()), card));
    check(api_->device_uuid(&uuid, card));
    check(api_->device_memory(&memory, card));
    return {.name = name.data(),
            .uuid = spell(uuid),
            .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            .clock_khz = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
            .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            .memory_bytes = memory,
            .watchdog = attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) != 0};
  }

  void check_context(int device) override {
    unsigned flags = 0;
    int active = 0;
    check(api_->context_state(handle(device), &flags, &active));
    if (active == 0) return;
    const DeviceScope scope(*this, device);
    std::size_t free = 0;
    std::size_t total = 0;
    check(api_->memory_info(&free, &total));
  }

  void enter(int device) override {
    const std::scoped_lock lock(mutex_);
    CUcontext& context = contexts_[device];
    if (context == nullptr) {
      const CUdevice card = handle(device);
      check(api_->retain_context(&context, card));
    }
    check(api_->push_context(context));
  }

  void leave() noexcept override {
    CUcontext context = nullptr;
    api_->pop_context(&context);
  }

  Module load_module(const void* image) override {
    CUmodule module = nullptr;
    check(api_->load_module(&module, image));
    return reinterpret_cast<Module>(module);
  }

  Function load_function(Module module, const std::string& name, std::uint32_t shared_bytes) override {
    CUfunction function = nullptr;
    check(api_->get_function(&function, reinterpret_cast<CUmodule>(module), name.c_str()));
    check(
        api_->set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(shared_bytes)));
    return reinterpret_cast<Function>(function);
  }

  void launch(Function function, LaunchShape shape, Stream stream, std::span<const std::byte> params) override {
    void* argument = const_cast<std::byte*>(params.data());
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{
        shape.blocks,         1, 1, shape.threads, 1, 1, shape.shared_bytes, reinterpret_cast<CUstream>(stream), &early,
        shape.early ? 1U : 0U};
    check(api_->launch(&config, reinterpret_cast<CUfunction>(function), &argument, nullptr));
  }

  void* allocate(std::size_t bytes) override {
    CUdeviceptr memory = 0;
    check(api_->allocate(&memory, bytes));
    return std::bit_cast<void*>(memory);
  }

  void deallocate(void* memory) noexcept override { api_->deallocate(std::bit_cast<CUdeviceptr>(memory)); }

  void upload(void* destination, const void* source, std::size_t bytes) override {
    check(api_->upload(std::bit_cast<CUdeviceptr>(destination), source, bytes));
  }

  void download(void* destination, const void* source, std::size_t bytes) override {
    check(api_->download(destination, std::bit_cast<CUdeviceptr>(source), bytes));
  }

 private:
  void check(CUresult result) const {
    if (result == CUDA_SUCCESS) return;
    const char* name = nullptr;
    const char* text = nullptr;
    const bool known =
        api_->error_name(result, &name) == CUDA_SUCCESS && api_->error_text(result, &text) == CUDA_SUCCESS;
    const int code = static_cast<int>(result);
    throw CudaError(
        code, known ? fmt::format("CUDA error {}, {}: {}", code, name, text) : fmt::format("CUDA error {}", code));
  }

  [[nodiscard]] CUdevice handle(int device) const {
    if (!absence_.empty()) throw CudaError(CUDA_ERROR_NO_DEVICE, absence_);
    CUdevice card = 0;
    check(api_->device(&card, device));
    return card;
  }

  std::unique_ptr<Api> api_;
  std::string absence_;
  int version_ = 0;
  int device_count_ = 0;
  std::mutex mutex_;
  std::map<int, CUcontext> contexts_;  // Retained for good, since loaded kernels live in them.
};

}  // namespace

bool CudaError::out_of_memory() const { return code_ == CUDA_ERROR_OUT_OF_MEMORY; }

bool CudaError::fatal() const {
  static constexpr std::array kFatal = {KEEL_FATAL_ERRORS};  // From keel_attention/safety/fatal_errors.csv.
  return std::ranges::find(kFatal, code_) != kFatal.end();
}

Driver& driver() {
  static auto* const instance = new CudaDriver;  // Never destroyed: other threads may use it during exit.
  return *instance;
}

}  // namespace keel
