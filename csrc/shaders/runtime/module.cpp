#include <dlfcn.h>
#include <link.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <utility>

#include "shaders/runtime/launch.h"
#include "shaders/runtime/signals.h"

namespace py = pybind11;

namespace torch_ext::shaders {
namespace {

using Triple = std::array<unsigned, 3>;

// The addresses that the library around `symbol` takes up.
Span image_around(const void* symbol) {
  Dl_info info;
  dladdr(symbol, &info);
  auto* base = static_cast<char*>(info.dli_fbase);
  const auto& header = *reinterpret_cast<const ElfW(Ehdr)*>(base);
  const auto* segments = reinterpret_cast<const ElfW(Phdr)*>(base + header.e_phoff);
  size_t size = 0;
  for (int i = 0; i < header.e_phnum; ++i)
    size = std::max<size_t>(size, segments[i].p_vaddr + segments[i].p_memsz);
  return {base, size, false};
}

py::dict as_dict(const Finding& found, const Span& image) {
  using namespace py::literals;
  const auto pair = [](ThreadId id) { return py::make_tuple(id.group, id.index); };
  const uintptr_t code = found.code - uintptr_t(image.data);
  return py::dict("kind"_a = found.kind, "thread"_a = pair(found.thread), "other"_a = pair(found.other),
                  "writes"_a = found.writes, "other_writes"_a = found.other_writes, "span"_a = found.span,
                  "offset"_a = found.offset, "size"_a = found.size, "code"_a = code < image.size ? code : 0,
                  "line"_a = found.line, "other_line"_a = found.other_line);
}

class LoadedKernel {
 public:
  // A library stays loaded for good: the system loads each file once, however often it is asked for.
  LoadedKernel(const std::string& path, const std::string& symbol, bool has_layout, bool checks)
      : checks_(checks) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    kernel_ = library ? static_cast<const msl::Kernel*>(dlsym(library, symbol.c_str())) : nullptr;
    if (kernel_ == nullptr) throw std::runtime_error(dlerror());
    image_ = image_around(kernel_);
    if (has_layout) learn_layout();
  }

  unsigned max_threads = msl::kMaxThreads;

  py::list parameters() const {
    py::list rows;
    for (unsigned i = 0; i < kernel_->parameter_count; ++i) {
      const msl::Parameter& parameter = kernel_->parameters[i];
      rows.append(py::make_tuple(parameter.source, parameter.is_const, parameter.element_size));
    }
    return rows;
  }

  py::list variables() const {
    py::list rows;
    for (const msl::Variable& variable : variables_)
      rows.append(py::make_tuple(variable.size, variable.element_size));
    return rows;
  }

  py::tuple launch(const std::vector<std::tuple<uintptr_t, size_t, bool, bool>>& spans,
                   const std::vector<std::array<size_t, 3>>& tables, Triple grid, Triple group, int cores,
                   const py::function& on_interrupt) const {
    if (layout_fault_) return py::make_tuple(as_dict(*layout_fault_, image_), py::list());
    Launch launch{
        kernel_, {grid[0], grid[1], grid[2]}, {group[0], group[1], group[2]}, {}, {}, variables_, nullptr,
        image_};
    for (const auto& [data, size, is_writable, is_constant] : spans)
      launch.spans.push_back({reinterpret_cast<char*>(data), size, is_writable, is_constant});
    for (const auto& [holder, first, count] : tables) launch.tables.push_back({holder, first, count});
    {
      py::gil_scoped_release released;
      launch.run(checks_, cores, [&, seen = interruptions()]() mutable {
        py::gil_scoped_acquire gil;
        if (PyErr_CheckSignals()) throw py::error_already_set();
        if (std::exchange(seen, interruptions()) != interruptions()) on_interrupt();
      });
    }
    py::list warnings;
    for (const Finding& warning : launch.warnings) warnings.append(as_dict(warning, image_));
    return py::make_tuple(launch.fault ? py::object(as_dict(*launch.fault, image_)) : py::none(), warnings);
  }

 private:
  void learn_layout() {
    msl::Layout layout{};
    Launch launch{kernel_, {1, 1, 1}, {1, 1, 1}, std::vector<Span>(kernel_->parameter_count),
                  {},      {},        &layout,   image_};
    py::gil_scoped_release released;
    launch.run(checks_, 1, [] {});
    if ((layout_fault_ = launch.fault)) return;
    max_threads = std::min(layout.max_threads, msl::kMaxThreads);
    variables_.assign(std::begin(layout.variables), std::end(layout.variables));
    while (!variables_.empty() && variables_.back().size == 0) variables_.pop_back();
  }

  const msl::Kernel* kernel_;
  bool checks_;
  Span image_;
  std::vector<msl::Variable> variables_;
  std::optional<Finding> layout_fault_;  // such as a frame too large for the stack. Each launch reports it
};

}  // namespace

PYBIND11_MODULE(_shaders, m) {
  py::class_<LoadedKernel>(m, "Kernel", py::module_local())
      .def(py::init<const std::string&, const std::string&, bool, bool>())
      .def_readonly("max_threads", &LoadedKernel::max_threads)
      .def("parameters", &LoadedKernel::parameters)
      .def("variables", &LoadedKernel::variables)
      .def("launch", &LoadedKernel::launch);
}

}  // namespace torch_ext::shaders
