// The few kernels that are not simply the CPU's. Each has the signature of the op that it is registered for.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext::emulator {

using at::IntArrayRef;
using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;
using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// tensors.cpp: making and copying.
Tensor empty(IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
             std::optional<at::Device> device, std::optional<bool> pin,
             std::optional<at::MemoryFormat> format);
Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> layout, std::optional<at::Device> device,
                     std::optional<bool> pin);
Tensor zero_tensor(IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                   std::optional<at::Device> device, std::optional<bool> pin);
Tensor& set_to_nothing(Tensor& self);
Tensor view_as_dtype(const Tensor& self, at::ScalarType dtype);
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking);
Tensor to_copy(const Tensor& self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
               std::optional<at::Device> device, std::optional<bool> pin, bool non_blocking,
               std::optional<at::MemoryFormat> format);
Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking);
Tensor copy_from_and_resize(const Tensor& source, const Tensor& target);

// routes.cpp: the turns towards Metal's own ops that only a macOS build of torch has compiled in.
Tensor route_convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                         IntArrayRef output_padding, int64_t groups, bool benchmark, bool deterministic,
                         bool cudnn, bool tf32);
ThreeTensors route_convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                        at::OptionalIntArrayRef bias_sizes, IntArrayRef stride,
                                        IntArrayRef padding, IntArrayRef dilation, bool transposed,
                                        IntArrayRef output_padding, int64_t groups,
                                        std::array<bool, 3> wanted);
Tensor route_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const OptionalTensor& mask, double dropout, bool causal, std::optional<double> scale,
                       bool grouped);
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const OptionalTensor& mask, double dropout, bool causal, std::optional<double> scale,
                         bool grouped);
ThreeTensors route_lstm(const Tensor& input, TensorList state, TensorList weights, bool has_biases,
                        int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first);

// Stand-ins for CPU kernels. They are given CPU tensors and a CPU generator.
namespace host {

// Metal's transposed convolution takes no bias. The CPU's is handed it this way, since adding it afterwards
// would round twice.
inline thread_local const Tensor* bias_of_transpose = nullptr;

// layers.cpp
Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias);
ThreeTensors linear_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                             std::array<bool, 3> wanted);
Tensor max_pool2d(const Tensor& input, IntArrayRef kernel, IntArrayRef stride, IntArrayRef padding,
                  IntArrayRef dilation, bool ceil);
Tensor max_pool2d_backward(const Tensor& grad, const Tensor& input, IntArrayRef kernel, IntArrayRef stride,
                           IntArrayRef padding, IntArrayRef dilation, bool ceil);
Tensor convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef padding,
                   IntArrayRef stride, IntArrayRef dilation, int64_t groups);
ThreeTensors convolution_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                  IntArrayRef padding, IntArrayRef stride, IntArrayRef dilation,
                                  int64_t groups, std::array<bool, 3> wanted);
Tensor convolution_transpose(const Tensor& input, const Tensor& weight, IntArrayRef padding,
                             IntArrayRef output_padding, IntArrayRef stride, IntArrayRef dilation,
                             int64_t groups);
TwoTensors convolution_transpose_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                          IntArrayRef padding, IntArrayRef output_padding, IntArrayRef stride,
                                          IntArrayRef dilation, int64_t groups, std::array<bool, 2> wanted);
Tensor bincount(const Tensor& input, const OptionalTensor& weights, int64_t least_length);
Tensor pack_int4(const Tensor& pairs, int64_t tiles);
Tensor int4_mm(const Tensor& input, const Tensor& packed, int64_t group_size, const Tensor& scales_and_zeros);

// attention.cpp
TwoTensors attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                     double dropout, bool causal, const OptionalTensor& dropout_mask,
                     std::optional<double> scale, bool grouped);
FourTensors efficient_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const OptionalTensor& mask, bool for_backward, double dropout, bool causal,
                                std::optional<double> scale);
FourTensors efficient_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                         const Tensor& value, const Tensor& mask, const Tensor& output,
                                         const Tensor& log_sums, const Tensor& seed, const Tensor& offset,
                                         double dropout, std::array<bool, 4> wanted, bool causal,
                                         std::optional<double> scale);

// lstm.cpp
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> lstm(const Tensor& input, TensorList state,
                                                                TensorList weights, bool has_biases,
                                                                int64_t layers, double dropout, bool train,
                                                                bool bidirectional, bool batch_first);
std::tuple<Tensor, std::vector<Tensor>, std::vector<Tensor>> lstm_backward(
    const OptionalTensor& grad_output, const OptionalTensor& grad_hidden, const OptionalTensor& grad_cell,
    const Tensor& gates, const Tensor& cells, const Tensor& input, const Tensor& outputs, TensorList state,
    TensorList weights, bool has_biases, int64_t layers, double dropout, bool train, bool bidirectional,
    bool batch_first);

// random.cpp
TwoTensors dropout(const Tensor& input, double p, std::optional<bool> train);
Tensor& bernoulli(Tensor& self, double p, std::optional<at::Generator> generator);
Tensor& exponential(Tensor& self, double rate, std::optional<at::Generator> generator);

}  // namespace host
}  // namespace torch_ext::emulator
