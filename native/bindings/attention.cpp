#include "bindings/attention.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/operator.h"
#include "kernels/select/route/routing.h"
#include "runtime/plan/speed_model.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace keel {
namespace {

// As Python's named tuples arrive.
using Sizes = std::array<std::int64_t, 6>;
using MaskSizes = std::array<std::int64_t, 3>;
using Ranges = std::vector<std::pair<int, int>>;

Problem problem_of(const Sizes& shape, const MaskSizes& mask = {}, bool causal = false,
                   const std::optional<Ranges>& exact_rows = {}, Part part = Part::kWhole, int block_size = 0) {
  Problem problem{std::bit_cast<Shape>(shape), std::bit_cast<MaskShape>(mask), causal, {}, part, block_size};
  if (!exact_rows) return problem;
  ExactRows& exact = problem.sparse.emplace();
  if (exact_rows->size() > ExactRows::kMostRanges) throw std::invalid_argument("there are too many exact ranges");
  for (const auto& [start, stop] : *exact_rows) exact.ranges[exact.count++] = {start, stop};
  return problem;
}

SpeedModel speed_model(const DeviceInfo& card, std::string kernel,
                       const std::vector<std::tuple<Sizes, double, double>>& rows) {
  std::vector<Timing> timings;
  timings.reserve(rows.size());
  for (const auto& [shape, int8, pytorch] : rows) timings.push_back({std::bit_cast<Shape>(shape), int8, pytorch});
  return {card, std::move(kernel), timings};
}

py::list kernels() {
  py::list all;
  for (const auto& [name, image, variant] : kVariants) {
    all.append(py::dict("name"_a = name, "image"_a = image, "shared_bytes"_a = variant.shared_bytes(),
                        "dim"_a = variant.format.dim, "precise"_a = variant.format.precise, "masked"_a = variant.masked,
                        "bulk"_a = variant.bulk, "sparse"_a = variant.sparse, "blocks"_a = variant.listed()));
  }
  return all;
}

}  // namespace

void bind_attention(py::module_& module) {
  py::register_exception<Unsupported>(module, "Unsupported", PyExc_RuntimeError);
  py::class_<DeviceInfo>(module, "Card")
      .def(py::init([](int capability, int multiprocessors, int clock_khz, int shared_bytes) {
             return DeviceInfo{
                 "sm_" + std::to_string(capability), {}, capability, multiprocessors, clock_khz, shared_bytes};
           }),
           "capability"_a, "multiprocessors"_a, "clock_khz"_a, "shared_bytes"_a)
      .def_readonly("uuid", &DeviceInfo::uuid)
      .def_readonly("capability", &DeviceInfo::capability)
      .def_property_readonly("float16_operations_per_second", [](const DeviceInfo& card) {
        return Machine::of(&card).float16_rate * card.multiprocessors;
      });
  py::enum_<Part>(module, "Part")
      .value("WHOLE", Part::kWhole)
      .value("PACK", Part::kPack)
      .value("ATTEND", Part::kAttend);
  py::class_<Problem>(module, "Problem")
      .def(py::init(&problem_of), "shape"_a, "mask"_a = MaskSizes{}, "causal"_a = false, "exact_rows"_a = py::none(),
           "part"_a = Part::kWhole, "block_size"_a = 0);
  py::class_<Options>(module, "Options")
      .def(py::init<bool, std::string, std::string, std::vector<std::string>, std::optional<std::int64_t>>(),
           "precise"_a = false, "kernel"_a = "", "preferred"_a = "", "refused"_a = py::tuple(),
           "scratch_limit"_a = py::none());
  py::class_<Plan>(module, "Plan")
      .def(py::init(&make_plan), "problem"_a, "options"_a, "card"_a)
      .def("__bytes__", [](const Plan& plan) { return py::bytes(reinterpret_cast<const char*>(&plan), sizeof plan); })
      .def_property_readonly("kernel", [](const Plan& plan) { return plan.kernel().name; })
      .def_property_readonly("splits", [](const Plan& plan) { return plan.schedule().splits; })
      .def_property_readonly("tile_pairs", [](const Plan& plan) { return plan.params().row_blocks * plan.tiles(); })
      .def_property_readonly("scratch_bytes", &Plan::scratch_bytes)
      .def_property_readonly("pieces", &Plan::pieces);
  py::class_<SpeedModel::Weights>(module, "SpeedWeights")
      .def_readonly("int8", &SpeedModel::Weights::int8)
      .def_readonly("pytorch", &SpeedModel::Weights::pytorch);
  py::class_<SpeedModel>(module, "SpeedModel")
      .def(py::init(&speed_model))
      .def_property_readonly("weights", &SpeedModel::weights)
      .def(
          "objection",
          [](const SpeedModel& model, const Sizes& shape, const MaskSizes& mask, bool causal, bool slow) {
            return model.objection(problem_of(shape, mask, causal), slow);
          },
          "shape"_a, "mask"_a = MaskSizes{}, "causal"_a = false, "slow_in_pytorch"_a = false);

  module.attr("FEWEST_KEYS") = kFewestKeys;
  module.attr("MOST_EXACT_RANGES") = ExactRows::kMostRanges;
  module.attr("OUTCOME_BYTES") = sizeof(sparse::Outcome);
  module.attr("OUTCOME_OFFSETS") =
      py::dict("error"_a = offsetof(sparse::Outcome, error), "kept"_a = offsetof(sparse::Outcome, kept));
  module.def("usable_card", usable_card);
  module.def("kernels", kernels);
  module.def("register_operator", register_operator);
  module.def("operator_error", operator_error);
  module.def("is_fatal", [](int code) { return CudaError(code, "").fatal(); });
}

}  // namespace keel
