#include <pybind11/pybind11.h>
#include <torch/csrc/jit/mobile/module.h>

#include "edge/session.h"

namespace py = pybind11;

namespace torch_ext::edge {
namespace {

// Names come from a model file or a backend, so they need not be UTF-8.
py::str decoded(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

py::list decoded(const std::vector<std::string>& texts) {
  py::list list;
  for (const auto& text : texts) {
    list.append(decoded(text));
  }
  return list;
}

py::tuple stop(Session& session) {
  const Capture capture = session.stop();
  py::list symbols;
  for (const Symbol& symbol : capture.symbols) {
    py::list stack;
    for (const SourceFrame& frame : symbol.stack) {
      stack.append(
          py::make_tuple(decoded(frame.file), frame.line, decoded(frame.function), decoded(frame.trace)));
    }
    symbols.append(py::make_tuple(decoded(symbol.hierarchy), stack));
  }
  const py::bytes rows(reinterpret_cast<const char*>(capture.rows.data()), capture.rows.size() * sizeof(Row));
  return py::make_tuple(rows, decoded(capture.texts), symbols, decoded(capture.methods));
}

}  // namespace

PYBIND11_MODULE(_edge, m) {
  m.def("has_debug_info", &has_debug_info);
  py::class_<Session>(m, "Session", py::module_local())
      .def(py::init([](torch::jit::mobile::Module& module, bool record_shapes, bool profile_memory,
                       bool with_stack, bool with_flops, bool with_modules) {
             return std::make_unique<Session>(
                 module, Options{record_shapes, profile_memory, with_stack, with_flops, with_modules});
           }),
           py::arg("module"), py::arg("record_shapes"), py::arg("profile_memory"), py::arg("with_stack"),
           py::arg("with_flops"), py::arg("with_modules"), py::keep_alive<1, 2>())
      .def("stop", &stop);
}

}  // namespace torch_ext::edge
