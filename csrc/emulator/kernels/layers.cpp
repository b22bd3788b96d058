#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/stack.h>

#include "emulator/dispatch/host_scope.h"
#include "emulator/kernels/kernels.h"

namespace torch_ext::emulator::host {

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  TORCH_CHECK(input.dim() == 0 || weight.dim() == 0 || input.size(-1) == weight.size(-1),
              "linear(): input and weight.T shapes cannot be multiplied (",
              input.dim() > 1 ? input.size(-2) : 1, "x", input.size(-1), " and ", weight.size(-1), "x",
              weight.dim() > 1 ? weight.size(-2) : 1, ")");
  if (input.dim() <= 2 || weight.dim() != 2 || input.is_contiguous()) return at::linear(input, weight, bias);
  // One product, as the CPU makes for a weight that requires grad. For any other it makes a slow batch of
  // them.
  Tensor output = at::linear(input.contiguous(), weight);
  return bias && bias->defined() ? output.add_(*bias) : output;
}

ThreeTensors linear_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                             std::array<bool, 3> wanted) {
  const Tensor matrix = weight.dim() == 2 ? weight : weight.unsqueeze(0);
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  const Tensor grad_rows = grad.reshape({rows, matrix.size(0)});
  ThreeTensors grads;
  if (wanted[0]) std::get<0>(grads) = grad_rows.mm(matrix.conj()).view(input.sizes());
  if (wanted[1]) {
    std::get<1>(grads) = grad_rows.t().mm(input.reshape({rows, matrix.size(1)}).conj()).view(weight.sizes());
  }
  if (wanted[2]) std::get<2>(grads) = grad_rows.sum(0);
  return grads;
}

Tensor max_pool2d(const Tensor& input, IntArrayRef kernel, IntArrayRef stride, IntArrayRef padding,
                  IntArrayRef dilation, bool ceil) {
  return std::get<0>(at::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil));
}

Tensor max_pool2d_backward(const Tensor& grad, const Tensor& input, IntArrayRef kernel, IntArrayRef stride,
                           IntArrayRef padding, IntArrayRef dilation, bool ceil) {
  const Tensor indices =
      std::get<1>(at::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil));
  return at::max_pool2d_with_indices_backward(grad, input, kernel, stride, padding, dilation, ceil, indices);
}

Tensor convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef padding,
                   IntArrayRef stride, IntArrayRef dilation, int64_t groups) {
  return at::convolution(input, weight, bias, stride, padding, dilation, false, {0}, groups);
}

ThreeTensors convolution_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                  IntArrayRef padding, IntArrayRef stride, IntArrayRef dilation,
                                  int64_t groups, std::array<bool, 3> wanted) {
  return at::convolution_backward(grad, input, weight, weight.sizes().slice(0, 1), stride, padding, dilation,
                                  false, {0}, groups, wanted);
}

Tensor convolution_transpose(const Tensor& input, const Tensor& weight, IntArrayRef padding,
                             IntArrayRef output_padding, IntArrayRef stride, IntArrayRef dilation,
                             int64_t groups) {
  const Tensor bias = bias_of_transpose != nullptr ? host_view(*bias_of_transpose) : Tensor();
  return at::convolution(input, weight, bias, stride, padding, dilation, true, output_padding, groups);
}

TwoTensors convolution_transpose_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                          IntArrayRef padding, IntArrayRef output_padding, IntArrayRef stride,
                                          IntArrayRef dilation, int64_t groups, std::array<bool, 2> wanted) {
  const ThreeTensors grads =
      at::convolution_backward(grad, input, weight, std::nullopt, stride, padding, dilation, true,
                               output_padding, groups, {wanted[0], wanted[1], false});
  return {std::get<0>(grads), std::get<1>(grads)};
}

// The CPU sums in float64 unless the weights are float32.
Tensor bincount(const Tensor& input, const OptionalTensor& weights, int64_t least_length) {
  const Tensor counts = input.bincount(weights, least_length);
  if (counts.scalar_type() != at::kDouble) return counts;
  return counts.to(weights->is_floating_point() ? weights->scalar_type() : at::kInt);
}

// The packed layout is opaque: only its shape is Metal's.
Tensor pack_int4(const Tensor& pairs, int64_t tiles) {
  TORCH_CHECK(pairs.dim() == 2 && pairs.scalar_type() == at::kByte,
              "expect weight to be a 2D tensor of uint8.");
  TORCH_CHECK(tiles == 2 || tiles == 4 || tiles == 8, "innerKTiles need to be 2, 4, or 8, got ", tiles);
  return pairs.clone(at::MemoryFormat::Contiguous)
      .view(at::kInt)
      .view({pairs.size(0) / 8, pairs.size(1) / (tiles * 8), 32, tiles / 2});
}

Tensor int4_mm(const Tensor& input, const Tensor& packed, int64_t group_size,
               const Tensor& scales_and_zeros) {
  TORCH_CHECK(packed.dim() == 4 && packed.scalar_type() == at::kInt, "expect B to be a 4D tensor of int32.");
  const int64_t outputs = packed.size(0) * 8;
  const Tensor pairs = packed.contiguous().view(at::kByte).view({outputs, -1});
  const Tensor levels = at::stack({pairs.bitwise_right_shift(4), pairs.bitwise_and(15)}, -1);
  const Tensor groups = scales_and_zeros.transpose(0, 1).to(at::kFloat);
  const Tensor weight =
      levels.view({outputs, -1, group_size}).to(at::kFloat).sub_(8).mul_(groups.narrow(2, 0, 1));
  return input.to(at::kFloat).mm(weight.add_(groups.narrow(2, 1, 1)).flatten(1).t()).to(input.scalar_type());
}

Kernels layer_kernels() {
  return {kernel<&linear>("linear"),
          kernel<&linear_backward>("linear_backward"),
          kernel<&max_pool2d>("max_pool2d"),
          kernel<&max_pool2d_backward>("max_pool2d_backward"),
          kernel<&convolution>("_mps_convolution"),
          kernel<&convolution_backward>("mps_convolution_backward"),
          kernel<&convolution_transpose>("_mps_convolution_transpose"),
          kernel<&convolution_transpose_backward>("mps_convolution_transpose_backward"),
          kernel<&pack_int4>("_convert_weight_to_int4pack"),
          kernel<&int4_mm>("_weight_int4pack_mm"),
          kernel<&bincount>("bincount")};
}

}  // namespace torch_ext::emulator::host
