#include "safety/signs.h"

#include <spdlog/fmt/fmt.h>

#include <array>
#include <utility>

namespace keel::safety {
namespace {

struct StickyError {
  int code;
  std::string_view text;  // How the CUDA runtime's message begins.
};

constexpr auto kStickyErrors = std::to_array<StickyError>({{214, "uncorrectable ECC error"},
                                                           {700, "an illegal memory access"},
                                                           {702, "the launch timed out"},
                                                           {710, "device-side assert"},
                                                           {714, "hardware stack error"},
                                                           {715, "an illegal instruction"},
                                                           {716, "misaligned address"},
                                                           {717, "operation not supported on global/shared address"},
                                                           {718, "invalid program counter"},
                                                           {719, "unspecified launch failure"},
                                                           {999, "unknown error"}});

constexpr auto kPhrases = std::to_array<std::pair<std::string_view, const char*>>({
    {"GPU is lost", "lost"},
    {"GPU requires reset", "lost"},
    {"fallen off the bus", "lost"},
    {"No devices were found", "lost"},
    {"Unable to determine the device handle", "lost"},
    {"VRAM Allocation failed", "aimdo"},
    {"Exception during processing", "exception"},
    {"got prompt", "prompt"},
    {"Prompt executed in", "end"},
    {"Requested to load", "model"},
    {"prepared for dynamic VRAM loading", "model"},
    {"it/s", "sampling"},
    {"s/it", "sampling"},
});

}  // namespace

Sign read_sign(std::string_view line) {
  const auto has = [&](std::string_view phrase) { return line.find(phrase) != std::string_view::npos; };
  if (has("CUDA")) {
    for (const auto& [code, text] : kStickyErrors) {
      // As PyTorch, Triton and Keel's own request for a restart spell it.
      const bool raised = has(fmt::format("CUDA error: {}", text)) || has(fmt::format("[CUDA]: {}", text)) ||
                          has(fmt::format("unusable after CUDA error {}", code));
      if (raised || has(fmt::format("CUDA API FAILED ({})", code))) return {"fatal", code, raised};
    }
  }
  for (const auto& [phrase, kind] : kPhrases) {
    if (has(phrase)) return {kind};
  }
  return {};
}

std::string name_error(int code) {
  for (const StickyError& error : kStickyErrors) {
    if (error.code == code) return fmt::format("CUDA error {} ({})", code, error.text);
  }
  return fmt::format("CUDA error {}", code);
}

}  // namespace keel::safety
