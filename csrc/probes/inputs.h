// Reads an op's arguments: their device, shapes and dtypes.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

#include "recorder/names.h"

namespace torch_ext::inputs {

using Values = c10::ArrayRef<const c10::IValue>;

// Tensor subclasses can answer device() and sizes() in Python, which a callback must never run.
inline bool on_mps(const at::TensorBase& tensor) {
  return tensor.key_set().has_backend(c10::BackendComponent::MPSBit);
}

inline c10::IntArrayRef shape(const at::TensorBase& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || impl.is_nested() || impl.has_symbolic_sizes_strides()) return {};
  return impl.sizes_default();
}

// Empty unless it is a list of tensors, some of which may be None.
inline c10::ArrayRef<c10::IValue> tensor_list(const c10::IValue& value) {
  if (!value.isList()) return {};
  const auto items = value.toListRef();
  return !items.empty() && (items[0].isTensor() || items[0].isNone()) ? items : c10::ArrayRef<c10::IValue>();
}

inline bool any_on_mps(Values values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() ? on_mps(value.toTensor()) : value.isDevice() && value.toDevice().is_mps())
      return true;
    for (const c10::IValue& item : tensor_list(value)) {
      if (item.isTensor() && on_mps(item.toTensor())) return true;
    }
  }
  return false;
}

// Whether its integer and boolean arguments are kept. Shapes decide the FLOPs of every other op.
inline bool has_settings(std::string_view op) {
  return (op.ends_with("convolution") || op.ends_with("_backward") || op.ends_with("_overrideable")) &&
         (op.find("convolution") != op.npos || op.ends_with("linear_backward"));
}

// What is kept of one call. It is hashed on every call, and written out only on first sight.
class Detail {
 public:
  Detail(Values values, bool with_shapes, bool with_settings, bool is_mps_copy)
      : values_(values), with_shapes_(with_shapes), with_settings_(with_settings) {
    if (is_mps_copy && values.size() == 3 && values[0].isTensor() && values[1].isTensor()) {
      const bool to_device = on_mps(values[0].toTensor());
      if (to_device != on_mps(values[1].toTensor())) copy_ = to_device ? "to_device" : "to_host";
      non_blocking_ = values[2].isBool() && values[2].toBool();
    }
  }

  bool is_transfer() const { return copy_ != nullptr; }
  bool empty() const { return values_.empty() || (!copy_ && !with_shapes_); }

  Hash hash() const {
    Hash hash;
    hash.add(reinterpret_cast<uintptr_t>(copy_) * 8 + non_blocking_ * 4 + with_settings_ * 2 + with_shapes_);
    if (!with_shapes_) return hash;
    for (const c10::IValue& value : values_) {
      add(hash, value);
      for (const c10::IValue& item : tensor_list(value)) add(hash, item, /*in_list=*/true);
      if (with_settings_) hash.add(setting(value));
    }
    return hash;
  }

  // Three lines of JSON, any of which may be empty: shapes, dtypes, attributes.
  std::string text() const {
    if (!with_shapes_) return "\n\n" + attributes();
    return each(values_, shape_text) + '\n' + each(values_, dtype_text) + '\n' + attributes();
  }

 private:
  static void add(Hash& hash, const c10::IValue& value, bool in_list = false) {
    if (!value.isTensor() || !value.toTensor().defined()) return hash.add(uint64_t{1} + in_list);
    const auto sizes = shape(value.toTensor());
    hash.add(sizes.size() << 16 | static_cast<uint64_t>(value.toTensor().scalar_type()) << 8 | (4 + in_list));
    for (const int64_t size : sizes) hash.add(size);
  }

  template <typename Items, typename Render>
  static std::string each(const Items& items, Render render) {
    std::string text = "[";
    for (const auto& item : items) (text += text.size() > 1 ? ", " : "") += render(item);
    return text + "]";
  }

  static std::string shape_text(const c10::IValue& value) {
    if (!value.isTensor()) return each(tensor_list(value), shape_text);
    return each(shape(value.toTensor()), [](int64_t size) { return std::to_string(size); });
  }

  static std::string dtype_text(const c10::IValue& value) {
    if (!tensor_list(value).empty()) return each(tensor_list(value), dtype_text);
    if (!value.isTensor() || !value.toTensor().defined()) return "\"\"";
    return '"' + std::string(c10::getDtypeNames(value.toTensor().scalar_type()).first) + '"';
  }

  // An integer, a boolean or a list of them, as JSON; empty for anything else.
  static std::string setting(const c10::IValue& value) {
    if (value.isBool()) return value.toBool() ? "true" : "false";
    if (value.isInt()) return std::to_string(value.toInt());
    if (!value.isList() || value.toListRef().empty()) return "";
    for (const c10::IValue& item : value.toListRef()) {
      if (!item.isInt() && !item.isBool()) return "";
    }
    return each(value.toListRef(), setting);
  }

  std::string attributes() const {
    if (copy_) {
      return std::string(R"({"copy": ")") + copy_ + R"(", "non_blocking": )" +
             (non_blocking_ ? "true}" : "false}");
    }
    std::string fields;
    for (size_t place = 0; with_settings_ && place < values_.size(); ++place) {
      if (const std::string value = setting(values_[place]); !value.empty()) {
        fields += (fields.empty() ? "\"" : ", \"") + std::to_string(place) + "\": " + value;
      }
    }
    return fields.empty() ? "" : R"({"arguments": {)" + fields + "}}";
  }

  const Values values_;
  const bool with_shapes_, with_settings_;
  const char* copy_ = nullptr;
  bool non_blocking_ = false;
};

// Whether a failure of this call can have no cause but a lack of memory.
inline bool only_allocates(std::string_view op, Values values) {
  if ((op != "aten::empty" && op != "aten::empty_strided") || values.size() < 3 || !values[0].isList())
    return false;
  for (const c10::IValue& size : values[0].toListRef()) {
    if (!size.isInt() || size.toInt() < 0) return false;
  }
  const c10::IValue& dtype = values[op == "aten::empty" ? 1 : 2];
  const auto type = dtype.isInt() ? dtype.toScalarType() : c10::get_default_dtype_as_scalartype();
  return type != c10::kDouble && type != c10::kComplexDouble;
}

}  // namespace torch_ext::inputs
