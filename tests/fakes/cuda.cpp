// A CUDA driver whose cards run the CPU reference or the emulator, and go wrong as the scenario says.
#include <cuda.h>
#ifdef KEEL_EMULATOR
#include <dlfcn.h>
#endif

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <thread>
#include <vector>

#include "emulator/launch.h"
#include "kernels/select/route/routing.h"
#include "reference/reference.h"
#include "scenario.h"

namespace {

using keel::fake::card;
using keel::fake::is;
using keel::fake::machine;

thread_local std::vector<int> current;
CUresult sticky = CUDA_SUCCESS;

CUresult status() {
  if (is("lost", current.back())) return CUDA_ERROR_UNKNOWN;
  return is("faulted", current.back()) ? CUDA_ERROR_ILLEGAL_ADDRESS : sticky;
}

int shared_bytes(int device) {
  const int capability = card(device).at("capability");
  if (capability < 80) return 65'536;
  return capability == 90 ? 232'448 : 101'376;
}

std::string without_prefix(const std::string& symbol) { return symbol.substr(std::strlen("keel_")); }

// A kernel's own fault, else the one for "*" if it is an attention kernel.
std::string fault_of(const std::string& symbol) {
  const nlohmann::json& faults = card(current.back()).at("faults");
  const std::string name = without_prefix(symbol);
  const bool attends = std::ranges::find(keel::kVariants, name, &keel::NamedVariant::name) != keel::kVariants.end();
  return faults.value(name, attends ? faults.value("*", "") : "");
}

void reverse_levels(const keel::Params& p) {
  using keel::sparse::kExactLevel;
  for (std::uint8_t& level : std::span(p.sparse.levels, std::size_t{p.group_heads} * p.row_blocks * p.tiles)) {
    if (level % kExactLevel != 0) level = kExactLevel - level;
  }
  for (std::size_t head = 0; head < p.group_heads; ++head) {
    std::uint32_t* histogram = p.sparse.histograms + head * keel::sparse::kLevels;
    std::reverse(histogram + 1, histogram + kExactLevel);
  }
}

void misbehave(const std::string& fault, const keel::Params& params) {
  if (fault == "reversed") reverse_levels(params);
  if (fault == "optimistic") params.sparse.outcomes->error /= 100;
  const keel::Shape& shape = params.shape;
  const auto row_bytes = static_cast<std::size_t>(shape.dim * keel::element_bytes(params.out.dtype));
  std::byte* last_row = params.out.row(shape.batch - 1, shape.heads - 1, shape.queries - 1);
  if (fault == "wrong") std::memset(last_row, 0, row_bytes);
  if (fault == "nan") std::memset(last_row, 0xff, 4);
  if (fault == "overrun") std::memset(last_row + row_bytes, 0, 2);
  if (fault == "crash") std::_Exit(139);
  if (fault == "hang") std::this_thread::sleep_for(std::chrono::minutes(2));
  if (fault == "700") sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
  if (fault == "lose") std::ofstream(keel::fake::condition("lost", current.back())).flush();
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
CUresult cuInit(unsigned) { return static_cast<CUresult>(machine().at("init_error")); }

CUresult cuDriverGetVersion(int* version) {
  *version = machine().at("cuda");
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuGetErrorString(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(machine().at("cards").size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::strncpy(name, card(device).at("name").get<std::string>().c_str(), size - 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, 0xab, sizeof *uuid);
  uuid->bytes[15] = static_cast<char>(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = size_t{16} << 30U;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int capability = card(device).at("capability");
  *value = 1;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = 36;
  if (attribute == CU_DEVICE_ATTRIBUTE_CLOCK_RATE) *value = 2'570'000;
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *value = shared_bytes(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (is("busy", device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  if (is("dying", device)) std::_Exit(1);
  *context = std::bit_cast<CUcontext>(std::intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  *active = is("idle", device) || is("dying", device) ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t*, size_t*) { return status(); }

CUresult cuCtxPushCurrent(CUcontext context) {
  current.push_back(static_cast<int>(std::bit_cast<std::intptr_t>(context) - 1));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return status();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  static std::map<std::string, std::string> names;
  if (fault_of(name) == "missing") return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *function = reinterpret_cast<CUfunction>(&(names[name] = name));
  return status();
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int bytes) {
  return bytes > shared_bytes(current.back()) ? CUDA_ERROR_INVALID_VALUE : status();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (status() != CUDA_SUCCESS) return status();
  if (static_cast<int>(config->sharedMemBytes) > shared_bytes(current.back())) return CUDA_ERROR_INVALID_VALUE;
  if (config->numAttrs > 0 && card(current.back()).at("capability") != 90) return CUDA_ERROR_NOT_SUPPORTED;
  const std::string& name = *reinterpret_cast<const std::string*>(function);
  const auto& params = *static_cast<const keel::Params*>(arguments[0]);
  std::ofstream(keel::fake::folder() / "launches.txt", std::ios::app) << without_prefix(name) + "\n";
#ifdef KEEL_EMULATOR
  if (is("emulated", current.back())) {
    const std::string library = "libkeel_emulator_" + card(current.back()).at("capability").dump() + ".so";
    auto* run =
        reinterpret_cast<decltype(&keel::emulator::emulate)>(dlsym(dlopen(library.c_str(), RTLD_NOW), "emulate"));
    run(name.c_str(), config->gridDimX, config->blockDimX, config->sharedMemBytes, &params);
    return CUDA_SUCCESS;
  }
#endif
  if (fault_of(name) == "large" && config->blockDimX >= 1024) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  if (fault_of(name) != "idle") keel::reference::run(without_prefix(name), params);
  misbehave(fault_of(name), params);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  if (is("full", current.back())) return CUDA_ERROR_OUT_OF_MEMORY;
  if (status() != CUDA_SUCCESS) return status();
  *memory = std::bit_cast<CUdeviceptr>(operator new (bytes, std::align_val_t{256}));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr memory) {
  operator delete (std::bit_cast<void*>(memory), std::align_val_t{256});
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  std::memcpy(std::bit_cast<void*>(to), from, bytes);
  return status();
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  std::memcpy(to, std::bit_cast<const void*>(from), bytes);
  return status();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
