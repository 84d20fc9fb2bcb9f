#include "runtime/plan/catalogue.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>

#include "runtime/cuda/images.h"

namespace keel {
namespace {

constexpr int kTuring = 75;
constexpr int kPtxCapability = 80;
constexpr int kLargestDim = 256;
// From the build: the version of its nvcc, as 13000 for 13.0, and the architectures that it has machine code for.
constexpr int kCudaVersion = KEEL_CUDA_VERSION;
constexpr std::array kArchitectures{KEEL_ARCHITECTURES};
constexpr bool kHasPtx = std::ranges::count(kArchitectures, kPtxCapability) > 0;

bool has_machine_code(const DeviceInfo& card) {
  return std::ranges::any_of(kArchitectures,
                             [&](int built) { return built / 10 == card.capability / 10 && built <= card.capability; });
}

// For sm_75. The GTX 16 series and its kin have none, but take the same instructions, so slowly that a launch could
// meet the watchdog. Only their names tell them apart.
bool has_tensor_cores(const DeviceInfo& card) {
  return card.name.find("RTX") != std::string::npos || card.name.ends_with(" T4") || card.name.ends_with(" T4G");
}

// Machine code runs on any driver of its major version, of which 12.8 is the oldest that Keel builds with.
// PTX needs a driver as new as its compiler.
int oldest_driver(const DeviceInfo& card) {
  return has_machine_code(card) ? std::max(kCudaVersion / 1000 * 1000, 12080) : kCudaVersion;
}

std::string driver_name(int version) {
  if (version == 12080) return "release 570 (CUDA 12.8)";
  if (version == 13000) return "release 580 (CUDA 13.0)";
  return fmt::format("one for CUDA {}.{}", version / 1000, version % 1000 / 10);
}

bool same_but_for_sparsity(std::string_view a, std::string_view b) {
  const auto stem = [](std::string_view name) {
    return name.substr(0, std::min(name.rfind("_sparse"), name.rfind("_blocks")));
  };
  return stem(a) == stem(b);
}

bool fits(const NamedVariant& kernel, const Problem& problem, const Options& options) {
  const Format& format = kernel.variant.format;
  const bool listed = kernel.variant.listed();
  const bool smallest =
      problem.shape.dim <= format.dim && (listed || format.dim == 64 || problem.shape.dim > format.dim / 2);
  const std::string_view family = kernel.variant.family == Family::kHopper ? "hopper" : "portable";
  const bool wanted =
      options.kernel.empty() || options.kernel == family || same_but_for_sparsity(options.kernel, kernel.name);
  const bool refused = std::ranges::count(options.refused, kernel.name) > 0;
  // Kernels that follow a list of tiles read key masks without being `masked`.
  const bool plain = !problem.causal && problem.mask.batch == 0;
  const bool able =
      problem.sparse ? kernel.variant.sparse : !kernel.variant.sparse && (kernel.variant.masked || listed || plain);
  return smallest && wanted && !refused && format.precise == options.precise && able &&
         listed == (problem.block_size > 0);
}

}  // namespace

std::string card_obstacle(const DeviceInfo& card, int driver_version) {
  if (card.capability < kTuring) {
    return fmt::format("{} is sm_{}, and Keel's kernels need sm_75 (RTX 20) or newer", card.name, card.capability);
  }
  if (card.capability == kTuring && !has_tensor_cores(card)) {
    return card.name + " is sm_75, where Keel's kernels need the tensor cores of an RTX card or a T4";
  }
  if (!has_machine_code(card) && (!kHasPtx || card.capability < kPtxCapability)) {
    return fmt::format(
        "this build of Keel leaves out sm_{}, which {} needs: delete keel_attention/_native*, and run install.py "
        "without KEEL_CUDA_ARCHITECTURES",
        card.capability, card.name);
  }
  if (driver_version < oldest_driver(card))
    return "the NVIDIA driver is too old: Keel's kernels need " + driver_name(oldest_driver(card)) + " or newer";
  return {};
}

DeviceInfo usable_card(int device) {
  if (const std::string absence = driver().absence(); !absence.empty()) throw Unsupported(absence);
  DeviceInfo card = driver().device_info(device);
  if (const std::string reason = card_obstacle(card, driver().version()); !reason.empty()) throw Unsupported(reason);
  return card;
}

int shared_bytes_on(const DeviceInfo& card, int planned) {
  return card.capability == kTuring ? std::min(planned, kTuringSharedBytes) : planned;
}

bool runs_on(const NamedVariant& kernel, const DeviceInfo& card) {
  const Variant& variant = kernel.variant;
  if (kernel_image(kernel.image) == nullptr) return false;
  if (shared_bytes_on(card, variant.shared_bytes()) > card.shared_bytes_per_block) return false;
  if (variant.family == Family::kHopper) return card.capability == 90;
  // Cards without machine code of their own run the sm_80 PTX, which has no kernel for TMA.
  if (variant.bulk) return has_machine_code(card) && (card.capability == 90 || card.capability / 10 == 12);
  // With more than 8 warps Turing would spill.
  return card.capability > kTuring || (card.capability == kTuring && variant.warps <= 8);
}

const NamedVariant& choose_kernel(const Problem& problem, const Options& options, const DeviceInfo* card) {
  if (problem.shape.dim > kLargestDim) throw Unsupported("head sizes over 256 have no INT8 kernel");
  bool any_fits = false;
  const NamedVariant* best = nullptr;
  for (const NamedVariant& kernel : kVariants) {
    if (!fits(kernel, problem, options)) continue;
    any_fits = true;
    if (card != nullptr && !runs_on(kernel, *card)) continue;
    if (best == nullptr || same_but_for_sparsity(kernel.name, options.preferred)) best = &kernel;
  }
  if (best != nullptr) return *best;
  const std::string which = options.kernel.empty() ? "INT8" : options.kernel;
  if (any_fits) throw Unsupported("this build has no " + which + " kernel that runs on " + card->name);
  throw Unsupported("no " + which + " kernel takes this head size, mask and backend");
}

}  // namespace keel
