#include "runtime/executor.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "reference/reference.h"
#include "runtime/cuda/images.h"

namespace keel {
namespace {

struct Loaded {
  Function function = nullptr;
  std::uint32_t asked_bytes = 0;  // The most dynamic shared memory so far.
  std::uint32_t allowed_bytes = 0;
};

// Loads each image and kernel on its first use on a device, whose context must be current, and keeps it.
Loaded load(int device, const Launch& launch) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string_view>, Module> modules;
  static std::map<std::tuple<int, std::string_view, int>, Loaded> kernels;

  const std::lock_guard lock(mutex);
  const std::uint32_t shared_bytes = launch.shape.shared_bytes;
  Loaded& kernel = kernels[{device, launch.name, launch.dim}];
  if (kernel.function == nullptr || shared_bytes > kernel.asked_bytes) {
    Module& loaded = modules[{device, launch.image}];
    if (loaded == nullptr) loaded = driver().load_module(kernel_image(launch.image));
    const std::uint32_t allowed = shared_bytes_on(driver().device_info(device), static_cast<int>(shared_bytes));
    kernel = {driver().load_function(loaded, "keel_" + launch.kernel(), allowed), shared_bytes, allowed};
  }
  return kernel;
}

}  // namespace

void run_on_card(int device, Stream stream, const Plan& plan, const Call& call, std::int64_t piece) {
  const DeviceScope scope(driver(), device);
  plan.launches(call, piece, [&](const Launch& launch, const Params& params) {
    const Loaded kernel = load(device, launch);
    LaunchShape shape = launch.shape;
    shape.shared_bytes = std::min(shape.shared_bytes, kernel.allowed_bytes);
    driver().launch(kernel.function, shape, stream, std::as_bytes(std::span(&params, 1)));
  });
}

void run_on_cpu(const Plan& plan, const Call& call, std::int64_t piece) {
  plan.launches(call, piece,
                [](const Launch& launch, const Params& params) { reference::run(launch.kernel(), params); });
}

void load_kernel(int device, const NamedVariant& kernel) {
  const DeviceScope scope(driver(), device);
  load(device, {kernel.image, kernel.name, grid(0, 0, false, kernel.variant.shared_bytes())});
}

}  // namespace keel
