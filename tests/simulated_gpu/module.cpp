// Builds the simulation as one library, and gives Python what simulated_gpu.py needs of it.
// Loading the library registers the device, which must happen before torch is imported.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "collectives.h"
#include "operators.h"

namespace simulated {

using ReleasesGil = py::call_guard<py::gil_scoped_release>;

void start() {
  has_context = true;
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  Py_AtExit([] {
    if (!is_forked) computing.lock();
  });
}

void bind_graph(py::module& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init([](bool) { return new Graph; }), py::arg("keep_graph") = false)
      .def(
          "capture_begin",
          [](Graph& graph, py::object, const std::string& mode) {
            TORCH_CHECK(current_stream_id, "CUDA graphs must be captured on a non-default stream.");
            current_stream().graph = &graph;
            if (mode == "global") global_capture = &graph;
          },
          py::arg("pool"), py::arg("capture_error_mode"))
      .def("capture_end",
           [](Graph& graph) {
             global_capture = nullptr;
             for (int id = 0; id < kStreamCount; id++) streams[id].graph = nullptr;
             TORCH_CHECK(!graph.is_invalid,
                         "CUDA error: operation failed due to a previous error during capture");
           })
      .def("replay", [](Graph& graph) {
        for (const Kernel& kernel : graph.kernels) current_stream().launch(kernel);
      });
}

// This can run only after torch has bound the base classes.
void bind_nccl(py::module& module) {
  using Options = ProcessGroupNCCL::Options;
  py::class_<ProcessGroupNCCL, c10d::Backend, c10::intrusive_ptr<ProcessGroupNCCL>> group(
      module, "ProcessGroupNCCL");
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(group, "Options")
      .def(py::init())
      .def("__deepcopy__",
           [](const Options& options, py::dict) { return c10::make_intrusive<Options>(options); })
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("split_from", &Options::split_from)
      .def_readwrite("split_color", &Options::split_color);
  group.def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, c10::intrusive_ptr<Options>>())
      .def_property_readonly("options", [](ProcessGroupNCCL& self) { return self.options; })
      .def("get_error", [](ProcessGroupNCCL& self) { return self.getError(); })
      .def("_group_start", [](ProcessGroupNCCL&) {})
      .def("_group_end", [](ProcessGroupNCCL&) {})
      .def("comm_split_count", [](ProcessGroupNCCL& self) { return self.split_count(); })
      .def(
          "perform_nocolor_split",
          [](ProcessGroupNCCL& self, at::Device) { self.split_without_joining(); }, ReleasesGil());
}

PYBIND11_MODULE(simulated_device, module) {
  module.def("start", start);
  module.def("is_forked", [] { return is_forked.load(); });
  module.def("device_count", [] { return Guard().deviceCount(); });
  module.def("default_generator", [] { return default_generator; });
  module.def("stream_id", [] { return current_stream_id; });
  module.def("set_stream_id", [](int id) { current_stream_id = id; });
  module.def("next_stream_id", next_stream_id);
  module.def("is_capturing", [] { return !!current_stream().graph; });
  module.def("synchronize", synchronize_device, ReleasesGil());
  module.def("sleep", [](double seconds) {
    current_stream().launch([=] { std::this_thread::sleep_for(1s * seconds); });
  });
  module.def("resize_storage", resize_storage);
  module.def("pin", [](uintptr_t address, size_t size) {
    auto* bytes = reinterpret_cast<char*>(address);
    blocks.add(bytes, {{bytes, [](char*) {}}, size});
  });
  module.def("unpin", [](uintptr_t address) { blocks.release(reinterpret_cast<char*>(address)); });
  module.def("bind_nccl", bind_nccl);
  bind_graph(module);
}

}  // namespace simulated
