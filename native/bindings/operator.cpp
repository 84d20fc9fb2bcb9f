#include "bindings/operator.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <bit>

#include "runtime/cuda/shared_library.h"
#include "runtime/executor.h"

namespace keel {
namespace {

// An empty tensor stands for no mask, block mask or lse: torch 2.9 passes optionals on a heap that a MinGW module
// cannot free.
constexpr const char* kSchema =
    "run(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor keep, Tensor(a!) out, Tensor(b!) lse, Tensor(c!) scratch, "
    "Tensor plan, "
    "float scale, float query_gain, float tolerance, float density, int piece, int stream) -> int";
enum Argument : std::uint8_t {
  kQ,
  kK,
  kV,
  kMask,
  kKeep,
  kOut,
  kLse,
  kScratch,
  kPlan,
  kScale,
  kQueryGain,
  kTolerance,
  kDensity,
  kPiece,
  kStream
};

// The functions are looked up at run time, so that the module also imports where there is no torch.
#define KEEL_TORCH_FUNCTION(name) \
  decltype(aoti_torch_##name)* name = find<decltype(aoti_torch_##name)>("aoti_torch_" #name)

struct Torch {
  SharedLibrary library;
  KEEL_TORCH_FUNCTION(library_init_fragment);
  KEEL_TORCH_FUNCTION(library_init_impl);
  KEEL_TORCH_FUNCTION(library_def);
  KEEL_TORCH_FUNCTION(library_impl);
  KEEL_TORCH_FUNCTION(delete_tensor_object);
  KEEL_TORCH_FUNCTION(get_data_ptr);
  KEEL_TORCH_FUNCTION(get_dim);
  KEEL_TORCH_FUNCTION(get_numel);
  KEEL_TORCH_FUNCTION(get_sizes);
  KEEL_TORCH_FUNCTION(get_strides);
  KEEL_TORCH_FUNCTION(get_dtype);
  KEEL_TORCH_FUNCTION(get_device_index);
  KEEL_TORCH_FUNCTION(dtype_bfloat16);
  KEEL_TORCH_FUNCTION(dtype_float16);
  KEEL_TORCH_FUNCTION(dtype_float32);
  KEEL_TORCH_FUNCTION(dtype_bool);

  template <class Function>
  Function* find(const char* name) const {
    auto* function = library.symbol<Function>(name);
    if (function == nullptr) throw std::runtime_error(std::string("this torch lacks ") + name);
    return function;
  }
};

const Torch* torch = nullptr;  // Set once, before the operator exists.

std::string& last_error() {
  // Never destroyed: MinGW runs a DLL's thread-local destructors after their storage is gone.
  thread_local auto* message = new std::string;
  return *message;
}

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

template <class Value>
Value get(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
  Value value{};
  require(getter(tensor, &value) == AOTI_TORCH_SUCCESS, "a tensor could not be read");
  return value;
}

DType dtype_of(AtenTensorHandle tensor) {
  const std::int32_t code = get(torch->get_dtype, tensor);
  if (code == torch->dtype_bfloat16()) return DType::kBFloat16;
  if (code == torch->dtype_float16()) return DType::kFloat16;
  if (code == torch->dtype_float32()) return DType::kFloat32;
  require(code == torch->dtype_bool(), "a tensor has an unsupported dtype");
  return DType::kBool;
}

struct Tensor {
  std::array<std::int64_t, 4> sizes{};
  View view;

  explicit Tensor(AtenTensorHandle handle) {
    require(get(torch->get_dim, handle) == 4, "a tensor is not 4-D");
    std::array<std::int64_t, 4> strides{};
    std::copy_n(get(torch->get_sizes, handle), 4, sizes.begin());
    std::copy_n(get(torch->get_strides, handle), 4, strides.begin());
    view = make_view(get(torch->get_data_ptr, handle), dtype_of(handle), sizes, strides);
  }
};

void attend(const StableIValue* stack) {
  const auto handle = [&](Argument which) { return same_bits<AtenTensorHandle>(stack[which]); };
  const auto count = [&](Argument which) { return get(torch->get_numel, handle(which)); };
  const auto data = [&](Argument which) { return get(torch->get_data_ptr, handle(which)); };

  const auto number = [&](Argument which) { return static_cast<float>(same_bits<double>(stack[which])); };

  require(count(kPlan) == sizeof(Plan) && get(torch->get_device_index, handle(kPlan)) < 0,
          "the bytes are not a plan's");
  const auto plan = std::bit_cast<Plan>(*static_cast<const std::array<std::byte, sizeof(Plan)>*>(data(kPlan)));
  const Tensor q(handle(kQ)), k(handle(kK)), v(handle(kV)), out(handle(kOut));
  Call call{.q = q.view,
            .k = k.view,
            .v = v.view,
            .mask = {},
            .out = out.view,
            .scale = number(kScale),
            .query_gain = number(kQueryGain),
            .tolerance = number(kTolerance),
            .density = number(kDensity)};
  call.scratch = static_cast<std::byte*>(data(kScratch));
  if (count(kLse) > 0) call.lse = static_cast<float*>(data(kLse));
  MaskShape mask_shape;
  if (count(kMask) > 0) {
    const Tensor mask(handle(kMask));
    mask_shape = {mask.sizes[0], mask.sizes[1], mask.sizes[2]};
    call.mask = mask.view;
  }

  const Shape shape{q.sizes[0], q.sizes[1], k.sizes[1], q.sizes[2], k.sizes[2], q.sizes[3]};
  require(k.sizes == v.sizes && q.sizes == out.sizes && q.sizes[0] == k.sizes[0] && q.sizes[3] == k.sizes[3] &&
              shape == plan.params().shape && mask_shape == plan.params().mask_shape,
          "the shapes are not the plan's");
  if (const std::int64_t size = plan.block_size(); size > 0) {
    const Tensor keep(handle(kKeep));
    const auto [batch, heads, rows, columns] = keep.sizes;
    require((batch == 1 || batch == shape.batch) && (heads == 1 || heads == shape.heads) &&
                rows == ceil_div(shape.queries, size) && columns == ceil_div(shape.keys, size),
            "the block mask does not fit the plan");
    call.keep = keep.view;
  }
  require(count(kScratch) >= plan.scratch_bytes(), "the scratch is too small for the plan");
  const auto piece = static_cast<std::int64_t>(stack[kPiece]);
  if (const int device = get(torch->get_device_index, handle(kQ)); device >= 0) {
    run_on_card(device, same_bits<Stream>(stack[kStream]), plan, call, piece);
  } else {
    run_on_cpu(plan, call, piece);
  }
}

void boxed_attend(StableIValue* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  std::int64_t status = 0;
  try {
    attend(stack);
  } catch (const CudaError& error) {
    status = error.code();
    last_error() = error.what();
  } catch (const std::exception& error) {
    status = kOperatorFailed;
    last_error() = error.what();
  }
  for (int tensor = kQ; tensor <= kPlan; ++tensor)
    torch->delete_tensor_object(same_bits<AtenTensorHandle>(stack[tensor]));
  stack[0] = static_cast<StableIValue>(status);
}

}  // namespace

void register_operator(const std::filesystem::path& library) {
  static const Torch functions{SharedLibrary(library)};
  if (torch != nullptr) return;
  torch = &functions;
  TorchLibraryHandle schemas = nullptr;
  TorchLibraryHandle kernels = nullptr;
  if (torch->library_init_fragment("keel", "operator.cpp", __LINE__, &schemas) != 0 ||
      torch->library_def(schemas, kSchema) != 0 ||
      torch->library_init_impl("keel", "CompositeExplicitAutograd", "operator.cpp", __LINE__, &kernels) != 0 ||
      torch->library_impl(kernels, "run", boxed_attend) != 0) {
    throw std::runtime_error("torch refused Keel's operator; is a second copy of Keel loaded?");
  }
}

const std::string& operator_error() { return last_error(); }

}  // namespace keel
