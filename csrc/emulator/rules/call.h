// A call of an op, as the condition of a rule sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <algorithm>

namespace torch_ext::emulator {

// The name that all overloads of an op share, in place or not: "add" for aten::add_.Scalar.
inline std::string_view family_of(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  name.remove_prefix(name.rfind(':') + 1);
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  // None if this overload has no such argument.
  const c10::IValue& operator[](std::string_view name) const {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    return position ? arguments[*position] : none_;
  }

  // Undefined if the argument is absent or is no tensor. Its sizes and dtype can still be asked for.
  const at::Tensor& tensor(std::string_view name) const { return tensor_in((*this)[name]); }
  const at::Tensor& tensor(size_t position = 0) const {
    return tensor_in(position < arguments.size() ? arguments[position] : (*this)[""]);
  }

  at::ScalarType dtype() const { return tensor().scalar_type(); }
  bool is(at::ScalarType other) const { return dtype() == other; }
  bool is_integral() const { return c10::isIntegralType(dtype(), /*includeBool=*/true); }
  bool is_complex() const { return c10::isComplexType(dtype()); }
  bool is_half() const { return is(at::kHalf) || is(at::kBFloat16); }
  bool is_single() const { return is(at::kFloat) || is(at::kComplexFloat); }

  bool says(std::string_view name, std::initializer_list<std::string_view> words) const {
    return (*this)[name].isString() && std::ranges::count(words, (*this)[name].toStringView()) > 0;
  }

  // Whether the two arguments are both tensors, and of different dtypes.
  bool mixes(std::string_view one, std::string_view other) const {
    return tensor(one).defined() && tensor(other).defined() && tensor(one).dtype() != tensor(other).dtype();
  }

  // Whether the tensor has more than 2**bits elements.
  bool exceeds(int bits, size_t position = 0) const { return tensor(position).numel() > int64_t{1} << bits; }

 private:
  static const at::Tensor& tensor_in(const c10::IValue& value) {
    return value.isTensor() ? value.toTensor() : undefined_;
  }

  static inline const c10::IValue none_;
  static inline const auto& undefined_ = *new at::Tensor;
};

}  // namespace torch_ext::emulator
