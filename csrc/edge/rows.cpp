#include "edge/rows.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/profiler/collection.h>

#include "torch_releases/differences.h"

namespace torch_ext::edge {
namespace {

namespace impl = torch::profiler::impl;
using impl::EventType;
using impl::ExtraFields;
using impl::Result;
using Op = ExtraFields<EventType::TorchOp>;
using Inputs = c10::ArrayRef<impl::op_input_t>;

template <EventType type>
const ExtraFields<type>* fields(const Result& event) {
  return std::get_if<ExtraFields<type>>(&event.extra_fields_);
}

template <typename Items, typename Render>
std::string json_list(const Items& items, Render render) {
  std::string json = "[";
  for (const auto& item : items) {
    json += json.size() > 1 ? ", " : "";
    json += render(item);
  }
  return json + "]";
}

std::string tensor_shape(const impl::TensorMetadata& tensor) {
  return json_list(tensor.sizes_, [](int64_t size) { return std::to_string(size); });
}

std::string shape_of(const impl::op_input_t& input) {
  if (const auto* tensor = std::get_if<impl::TensorMetadata>(&input)) {
    return tensor_shape(*tensor);
  }
  const auto* tensors = std::get_if<std::vector<impl::TensorMetadata>>(&input);
  return tensors != nullptr ? json_list(*tensors, tensor_shape) : "[]";
}

std::string dtype_of(const impl::op_input_t& input) {
  if (const auto* tensor = std::get_if<impl::TensorMetadata>(&input)) {
    return '"' + std::string(c10::scalarTypeToTypeMeta(tensor->dtype_).name()) + '"';
  }
  if (std::holds_alternative<std::vector<impl::TensorMetadata>>(input)) {
    return "\"TensorList\"";
  }
  return std::holds_alternative<c10::IValue>(input) ? "\"Scalar\"" : "\"\"";
}

std::string integers_of(const c10::IValue& value) {
  if (value.isList()) {
    return json_list(value.toListRef(), integers_of);
  }
  if (value.isBool()) {
    return value.toBool() ? "true" : "false";
  }
  return value.isInt() ? std::to_string(value.toInt()) : "null";
}

// The interpreter calls an op with its whole value stack, and all of it is recorded. The arguments are on
// top.
Inputs own_inputs(const Op& op, Inputs recorded) {
  const auto found = c10::Dispatcher::singleton().findSchema({op.name_, op.overload_name_});
  const size_t count = found ? found->schema().arguments().size() : recorded.size();
  return count < recorded.size() ? recorded.slice(recorded.size() - count) : recorded;
}

// The integer and boolean arguments by position, from which FLOPs are counted.
std::string arguments_of(Inputs scalars, Inputs lists) {
  std::string json;
  for (const Inputs inputs : {scalars, lists}) {
    for (size_t place = 0; place < inputs.size(); ++place) {
      if (const auto* value = std::get_if<c10::IValue>(&inputs[place])) {
        json += (json.empty() ? "\"" : ", \"") + std::to_string(place) + "\": " + integers_of(*value);
      }
    }
  }
  return "{\"arguments\": {" + json + "}}";
}

class Flattener {
 public:
  explicit Flattener(bool with_flops) : with_flops_(with_flops) {}

  void visit(const Result& event, int64_t host) {
    Row row;
    row.start_ns = event.start_time_ns_;
    row.end_ns = std::max(event.endTimeNS(), row.start_ns);
    row.thread = event.kineto_info_.resource;
    row.host = host;
    if (describe(event, row)) {
      host = row.kind == kOp ? static_cast<int64_t>(capture.rows.size()) : host;
      capture.rows.push_back(row);
    }
    for (const auto& child : event.children_) {
      visit(*child, host);
    }
  }

  Capture capture;

 private:
  // Whether the event gets a row.
  bool describe(const Result& event, Row& row) {
    if (const auto* op = fields<EventType::TorchOp>(event)) {
      return describe_op(*op, row);
    }
    if (const auto* reported = fields<EventType::Backend>(event)) {
      row.kind = kBackend;
      row.name =
          intern(reported->name_ + (reported->backend_.empty() ? "" : " [" + reported->backend_ + "]"));
      row.backend = intern(reported->backend_);
      row.handle = reported->debug_handle_;
    } else if (const auto* block = fields<EventType::Allocation>(event)) {
      row.kind = kMemory;
      row.name = intern("[memory]");
      row.device = intern(c10::DeviceTypeName(block->device_type_, /*lower_case=*/true));
      row.bytes = block->alloc_size_;
      row.address = reinterpret_cast<intptr_t>(block->ptr_);
      row.allocated_bytes = static_cast<int64_t>(block->total_allocated_);
    } else if (const auto* failure = fields<EventType::OutOfMemory>(event)) {
      row.kind = kOutOfMemory;
      row.name = intern("[OutOfMemory]");
      row.device = intern(c10::DeviceTypeName(failure->device_type_, /*lower_case=*/true));
    }
    return row.name >= 0;
  }

  bool describe_op(const Op& op, Row& row) {
    row.name = intern(op.name_);
    if (op.scope_ == at::RecordScope::LITE_INTERPRETER) {
      row.run = run_of(op.debug_handle_);
      row.handle = handle_of(op.debug_handle_);
      return true;
    }
    if (op.scope_ == at::RecordScope::USER_SCOPE) {
      row.kind = kAnnotation;
      return true;
    }
    if (row.host < 0) {
      return false;
    }
    row.kind = kInnerOp;
    const Inputs inputs = own_inputs(op, releases::recorded_inputs(op));
    row.shapes = intern(json_list(inputs, shape_of));
    // The interpreter's event does not say which overload it called. The dispatcher's of the same name does.
    Row& host = capture.rows[row.host];
    if (host.name == row.name && host.shapes < 0) {
      host.shapes = row.shapes;
      host.dtypes = intern(json_list(inputs, dtype_of));
    }
    if (with_flops_) {
      row.arguments = intern(arguments_of(inputs, own_inputs(op, releases::recorded_lists(op))));
    }
    return with_flops_;
  }

  int64_t intern(const std::string& text) {
    const auto [entry, is_new] = places_.try_emplace(text, static_cast<int64_t>(capture.texts.size()));
    if (is_new) {
      capture.texts.push_back(text);
    }
    return entry->second;
  }

  bool with_flops_;
  std::unordered_map<std::string, int64_t> places_;
};

}  // namespace

Capture flatten(const torch::autograd::profiler::ProfilerResult& result, bool with_flops) {
  Flattener flattener(with_flops);
  for (const auto& root : result.event_tree()) {
    flattener.visit(*root, -1);
  }
  return std::move(flattener.capture);
}

}  // namespace torch_ext::edge
