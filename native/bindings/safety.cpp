// Structured values cross as JSON text.
#include "bindings/safety.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "safety/clock.h"
#include "safety/monitor.h"
#include "safety/probe.h"
#include "safety/self_test.h"
#include "safety/supervisor.h"

namespace keel {

namespace py = pybind11;

namespace {

// For `note_call`, where pybind11's general conversion would be the largest cost.
std::vector<std::int64_t> shape_from(const py::tuple& sizes) {
  std::vector<std::int64_t> shape;
  shape.reserve(sizes.size());
  for (const py::handle size : sizes) {
    shape.push_back(PyLong_AsLongLong(size.ptr()));
    if (shape.back() == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  }
  return shape;
}

}  // namespace

void bind_safety(py::module_& parent) {
  using safety::dump;
  using safety::Json;
  using safety::Obstacle;
  using safety::Render;
  using safety::Supervisor;
  using Text = const std::string&;
  const py::call_guard<py::gil_scoped_release> slow;  // For whatever may wait on the disk or the driver.
  py::module_ module = parent.def_submodule("safety");

  py::enum_<Obstacle>(module, "Obstacle")
      .value("REFUSED", Obstacle::kRefused)
      .value("NEEDS_TEST", Obstacle::kNeedsTest)
      .value("FAULTED", Obstacle::kFaulted)
      .value("SAFE_MODE", Obstacle::kSafeMode)
      .value("NEEDS_REFRESH", Obstacle::kNeedsRefresh);

  py::class_<Render, std::shared_ptr<Render>>(module, "Render")
      .def(
          "note",
          [](Render& render, Text type, Text text) {
            const double time = safety::now();
            render.note(type, text, time);
            return time;
          },
          slow)
      .def("note_node", &Render::note_node, slow)
      .def("note_failure", &Render::note_failure, slow)
      .def("await_sample", &Render::await_sample, slow)
      .def("stop_sampling", &Render::stop_sampling, slow);

  py::class_<Supervisor>(module, "Supervisor")
      .def(py::init<const std::filesystem::path&, int>())
      .def("refusal",
           [](Supervisor& supervisor, int device, Text kernel, bool self_test, bool safe_mode) {
             return supervisor.refusal(device, kernel, {self_test, safe_mode});
           })
      .def("note_call",
           [](Supervisor& supervisor, std::optional<int> device, std::string&& backend,
              std::optional<std::string>&& kernel, const py::sequence& shape, std::uint64_t scratch_bytes,
              std::optional<std::string>&& reason) {
             supervisor.note_call(
                 {device, std::move(backend), std::move(kernel), shape_from(shape), scratch_bytes, std::move(reason)});
           })
      .def("note_fault", &Supervisor::note_fault, slow)
      .def("check_contexts", &Supervisor::check_contexts, slow)
      .def(
          "observe", [](Supervisor& supervisor, Text readings) { supervisor.observe(Json::parse(readings)); }, slow)
      .def(
          "abandoned", [](Supervisor& supervisor) { return dump(supervisor.abandoned()); }, slow)
      .def("due_for_test", &Supervisor::due_for_test, slow)
      .def("begin_self_test", &Supervisor::begin_self_test, slow)
      .def(
          "end_self_test",
          [](Supervisor& supervisor, int device, Text reports, Text ending) {
            supervisor.end_self_test(device, Json::parse(reports), ending);
          },
          slow)
      .def("forget_verdicts", &Supervisor::forget_verdicts, slow)
      .def("refresh", &Supervisor::refresh, slow)
      .def("begin_render", &Supervisor::begin_render, slow)
      .def("running", &Supervisor::running, slow)
      .def(
          "add_samples",
          [](Supervisor& supervisor, Render& render, Text readings, std::optional<double> at) {
            supervisor.add_samples(render, Json::parse(readings), at);
          },
          slow)
      .def("note_unobserved", &Supervisor::note_unobserved, slow)
      .def("end_render", &Supervisor::end_render, slow)
      .def("reset", &Supervisor::reset, slow)
      .def(
          "status", [](Supervisor& supervisor) { return dump(supervisor.status()); }, slow)
      .def(
          "usage", [](Supervisor& supervisor) { return dump(supervisor.usage()); }, slow)
      .def(
          "hardware", [](Supervisor& supervisor) { return dump(supervisor.hardware()); }, slow);

  module.def(
      "device_uuids",
      [] {
        std::vector<std::string> uuids;
        for (const safety::Card& card : safety::cards()) uuids.push_back(card.info.uuid);
        return uuids;
      },
      slow);
  module.def("process_name", safety::process_name);
  module.def("read_cards", [](const std::vector<std::string>& uuids, bool settings) {
    return dump(safety::read_cards(uuids, settings));
  });
  module.def("record_aftermath", safety::record_aftermath);
  module.def("run_self_test",
             [](Text uuid, const std::vector<std::string>& kernels, const std::function<void(Text)>& print) {
               safety::run_self_test(uuid, kernels, [&](const Json& report) { print(dump(report)); });
             });
}

}  // namespace keel
