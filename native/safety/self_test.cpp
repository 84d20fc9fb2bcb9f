#include "safety/self_test.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>

#include "kernels/select/route/routing.h"
#include "runtime/executor.h"
#include "safety/known_answer.h"
#include "safety/probe.h"

namespace keel::safety {
namespace {

// No length fills a tile.
std::vector<Setting> dense_trials(std::int64_t dim, bool masked) {
  const auto mask = [&](std::int64_t queries) { return masked ? MaskShape{1, 1, queries} : MaskShape{}; };
  std::vector<Setting> trials;
  // Round the ring of tiles and past one block of queries, in one pass, as a render does.
  trials.push_back({{{1, 2, 1, 203, 709, dim}, mask(203)}});
  // Unaligned rows, uneven tiles and split keys.
  trials.push_back({{{2, 1, 1, 45, 333, dim - 3}, mask(1)}, DType::kFloat16, Rows::kSpikes, false, 2});
  trials.push_back({{{1, 1, 1, 21, 333, dim}, mask(21)}, DType::kFloat32, Rows::kNoise, true});
  trials.push_back({{{1, 2, 1, 21, 333, dim}, mask(1)}, DType::kFloat16, Rows::kOffset});
  // More tiles than the sums take in before they are tidied.
  const std::int64_t long_keys = Format{static_cast<int>(dim), false}.keys() * std::int64_t{257} + 5;
  trials.push_back({{{1, 1, 1, 3, long_keys, 16}, {}}});
  if (!masked) return trials;
  trials.push_back({{{1, 1, 1, 211, 211, dim}, {}, true}});
  trials.push_back({{{1, 1, 1, 45, 45, dim}, mask(1), true}, DType::kBFloat16, Rows::kNoise, true});
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int queries : {1, 21})
      trials.push_back({{{1, 1, 1, 21, 333, 16}, mask(queries)}, dtype, Rows::kNoise, true});
  }
  return trials;
}

// Noise does not compress, so the pilot must keep it all. The curve is wrong unless it is grouped and summarised well.
// The scene takes a render's path, by a tolerance, and has two tiles of summaries.
std::vector<Setting> sparse_trials(std::int64_t dim) {
  const ExactRows none, some{1, {{20, 50}}};
  std::vector<Setting> trials;
  trials.push_back({{{1, 1, 1, 259, 461, dim}, {}, false, some}, DType::kFloat32, Rows::kSpikes, false, 1, 0.001F});
  trials.push_back({{{1, 2, 1, 259, 709, dim}, {}, false, none}, DType::kBFloat16, Rows::kCurve, false, 1, 0, 0.3F});
  trials.push_back({{{1, 1, 1, 259, 4229, 13}, {1, 1, 1}, false, none}, DType::kFloat16, Rows::kScene, true, 1, 0.1F});
  return trials;
}

// The first has two words in each list, and tiles that only the key mask hides.
std::vector<Setting> block_trials(std::int64_t dim) {
  const auto problem = [](const Shape& shape, const MaskShape& mask, int size) {
    return Problem{.shape = shape, .mask = mask, .block_size = size};
  };
  return {{problem({1, 2, 1, 131, 2200, 29}, {1, 1, 1}, 64), DType::kFloat16, Rows::kNoise, true},
          {problem({2, 1, 1, 203, 709, dim}, {}, 128), DType::kBFloat16, Rows::kSpikes},
          {problem({1, 2, 1, 70, 709, dim}, {}, 64), DType::kFloat32, Rows::kOffset}};
}

std::vector<Setting> trials_for(const Variant& variant) {
  if (variant.listed()) return block_trials(variant.format.dim);
  return variant.sparse ? sparse_trials(variant.format.dim) : dense_trials(variant.format.dim, variant.masked);
}

// Adds the time from the first launch to the last one's end to `gpu_ms`.
Grade attempt(int device, const NamedVariant& kernel, const KnownAnswer& trial, double& gpu_ms) {
  Driver& cuda = driver();
  const DeviceScope scope(cuda, device);
  const Plan plan(trial.problem(), kernel,
                  {.splits = trial.setting().splits,
                   .group_heads = trial.problem().shape.all_heads(),
                   .step_blocks = 64,
                   .largest_launches = trial.setting().rows == Rows::kScene});
  std::vector<std::byte> host(trial.block().begin(), trial.block().end());
  const std::size_t block_bytes = host.size();
  const std::size_t scratch_start = ceil_div<std::size_t>(block_bytes, 256) * 256;
  host.resize(scratch_start + static_cast<std::size_t>(plan.scratch_bytes()), std::byte{0xff});

  const auto release = [&](void* memory) { cuda.deallocate(memory); };
  const std::unique_ptr<void, decltype(release)> memory(cuda.allocate(host.size()), release);
  cuda.upload(memory.get(), host.data(), host.size());
  Call call = trial.at(static_cast<std::byte*>(memory.get()));
  call.scratch = static_cast<std::byte*>(memory.get()) + scratch_start;

  const auto start = std::chrono::steady_clock::now();
  run_on_card(device, nullptr, plan, call);
  host.resize(block_bytes);
  cuda.download(host.data(), memory.get(), block_bytes);
  gpu_ms += std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  Grade grade = trial.grade(std::move(host));
  if (grade.fault.empty() && plan.has(Stage::kRoute)) {
    sparse::Outcome outcome{};
    cuda.download(&outcome, call.scratch, sizeof outcome);
    grade.fault = trial.routing_fault(outcome, plan.params().row_blocks * plan.tiles(), grade.error);
  }
  return grade;
}

// Throws CudaError only for a lack of memory, which says nothing about the kernel.
Json test_kernel(int device, const NamedVariant& kernel, const std::vector<KnownAnswer>& trials,
                 const std::function<void(const Json&)>& report) {
  Json result = {{"kernel", kernel.name}, {"state", "loading"}, {"loads", false}};
  try {
    report(result);
    load_kernel(device, kernel);
    result.update({{"state", "running"}, {"loads", true}});
    report(result);
    double gpu_ms = 0;
    double error = 0;
    for (const KnownAnswer& trial : trials) {
      const Grade grade = attempt(device, kernel, trial, gpu_ms);
      if (trial.setting().rows != Rows::kScene) error = std::max(error, grade.error);  // Its error is asked for.
      if (!grade.fault.empty()) result.emplace("reason", grade.fault);
    }
    result.update({{"error_percent", 100 * error}, {"gpu_ms", gpu_ms}});
  } catch (const CudaError& error) {
    if (error.out_of_memory()) throw;
    result.update({{"reason", error.what()}, {"fatal", error.fatal()}});
  }
  result["state"] = result.contains("reason") ? "failed" : "passed";
  return result;
}

}  // namespace

void run_self_test(const std::string& uuid, const std::vector<std::string>& kernels,
                   const std::function<void(const Json&)>& report) {
  const auto card = std::ranges::find(cards(), uuid, [](const Card& each) { return each.info.uuid; });
  if (card == cards().end()) {
    report({{"state", "untested"}, {"reason", "a new process does not see the card"}});
    return;
  }
  try {
    const DeviceScope context(driver(), card->index);
    std::map<std::tuple<int, bool, bool, bool>, std::vector<KnownAnswer>> trials;
    for (const NamedVariant& kernel : kVariants) {
      if (std::ranges::find(kernels, kernel.name) == kernels.end()) continue;
      const Variant& variant = kernel.variant;
      std::vector<KnownAnswer>& suitable =
          trials[{variant.format.dim, variant.masked, variant.sparse, variant.listed()}];
      if (suitable.empty()) {
        for (const Setting& each : trials_for(variant)) suitable.emplace_back(each);
      }
      const Json result = test_kernel(card->index, kernel, suitable, report);
      report(result);
      if (field(result, "fatal") == true) return;
    }
  } catch (const CudaError& error) {
    report({{"state", "untested"},
            {"reason", error.out_of_memory() ? "the card is too full to test"
                                             : fmt::format("the card cannot be opened ({})", error.what())}});
  }
}

}  // namespace keel::safety
