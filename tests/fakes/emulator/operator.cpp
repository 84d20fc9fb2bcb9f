// Stands in for torch.ops.keel.run, so that a test can send any call on CPU tensors through the kernels' source.
#include "launch.h"
#include "runtime/plan/plan.h"

namespace {

struct Tensor {
  void* data;
  keel::DType dtype;
  std::array<std::int64_t, 4> sizes, strides;

  keel::View view() const { return keel::make_view(data, dtype, sizes, strides); }
};

}  // namespace

// `tensors` are q, k, v, the mask, the output and the block mask, and `numbers` the operator's four.
extern "C" [[gnu::visibility("default")]] void run(const Tensor* tensors, float* lse, std::byte* scratch,
                                                   const keel::Plan* plan, const float* numbers, int piece) {
  const keel::Call call{
      tensors[0].view(), tensors[1].view(), tensors[2].view(), tensors[3].view(), tensors[4].view(), lse,
      scratch,           numbers[0],        numbers[1],        numbers[2],        numbers[3],        tensors[5].view()};
  plan->launches(call, piece, [](const keel::Launch& launch, const keel::Params& params) {
    const keel::LaunchShape& shape = launch.shape;
    keel::emulator::emulate(("keel_" + launch.kernel()).c_str(), shape.blocks, shape.threads, shape.shared_bytes,
                            &params);
  });
}
