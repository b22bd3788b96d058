// Each limit is a check in torch's Metal backend, and its message is the cause that a Mac gives.
#include "emulator/dispatch/limits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "emulator/runtime/hooks.h"

namespace torch_ext::emulator {
namespace {

using at::ScalarType;
constexpr auto is_complex = c10::isComplexType;

bool is_integral(ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/true);
}

bool is_not_float32(ScalarType dtype) {
  return dtype != at::kFloat;
}

bool is_not_single_precision(ScalarType dtype) {
  return dtype != at::kFloat && dtype != at::kComplexFloat;
}

template <ScalarType kDtype>
bool is(ScalarType dtype) {
  return dtype == kDtype;
}

// Applies to the op's first argument.
Limit refuse(bool (*is_refused)(ScalarType), const char* cause) {
  return
      [=](const Call& call) { TORCH_CHECK(!is_refused(call.arguments[0].toTensor().scalar_type()), cause); };
}

// Metal has only pooling with a fixed window, so the window must come out the same everywhere.
template <bool kAverages>
void adaptive_pool(const Call& call) {
  const std::vector<int64_t> output_size = call["output_size"].toIntVector();
  at::IntArrayRef input = call["self"].toTensor().sizes(), output = output_size;
  if (input.size() < 3 || output.size() != 2) return;  // the kernel has its own errors for these
  input = input.slice(input.size() - 2);
  if (std::min({input[0], input[1], output[0], output[1]}) <= 0) return;
  const bool shrinks = input[0] >= output[0] && input[1] >= output[1];
  TORCH_CHECK(
      shrinks || (input[0] <= output[0] && input[1] <= output[1]),
      "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser than "
      "output height and width");
  const at::IntArrayRef larger = shrinks ? input : output, smaller = shrinks ? output : input;
  TORCH_CHECK(!kAverages || (larger[0] % smaller[0] == 0 && larger[1] % smaller[1] == 0),
              "Adaptive pool MPS: ",
              shrinks ? "input sizes must be divisible by output sizes"
                      : "output sizes must be divisible by input sizes",
              ". Non-divisible input sizes are not implemented on MPS device yet. The input is ", input,
              " and the output ", output, ".");
}

// Before macOS 15.1, Metal gives wrong values when any dimension of a convolution's output is above 2**16.
void convolution_size(const Call& call) {
  if (is_on_macos_or_newer(15, 1)) return;
  const at::Tensor &input = call["self"].toTensor(), &weight = call["weight"].toTensor();
  if (input.dim() < 3 || input.dim() != weight.dim()) return;
  const bool transposed = family_of(call.schema) == "_mps_convolution_transpose";
  int64_t largest =
      std::max(input.size(0), transposed ? weight.size(1) * call["groups"].toInt() : weight.size(0));
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto along = [&](std::string_view name) {
      const std::vector<int64_t> values = call[name].toIntVector();
      return values.empty() ? 0 : values[std::min<size_t>(dim - 2, values.size() - 1)];
    };
    const int64_t reach = along("dilation") * (weight.size(dim) - 1) + 1 - 2 * along("padding");
    const int64_t stride = std::max<int64_t>(along("stride"), 1);
    largest = std::max(largest, transposed ? (input.size(dim) - 1) * stride + reach + along("output_padding")
                                           : (input.size(dim) - reach) / stride + 1);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      largest <= 65536,
      "Output channels > 65536 not supported at the MPS device. macOS 15.1 lifts this limit.");
}

void transposed_3d_convolution(const Call& call) {
  const at::Tensor& input = call["self"].toTensor();
  TORCH_CHECK(input.dim() != 5 || !c10::isReducedFloatingType(input.scalar_type()),
              "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS");
}

// Metal's only 64-bit atomic operations are minimum and maximum, from macOS 15 on.
void scatter_of_int64(const Call& call) {
  if (call["self"].toTensor().scalar_type() != at::kLong || call["index"].toTensor().numel() == 0) return;
  const std::string_view reduction = call["reduce"].toStringView();
  TORCH_CHECK(reduction != "prod",
              "scatter_reduce(prod) on int64 is not supported on MPS: Metal has no atomic for it");
  TORCH_CHECK(
      (reduction != "amin" && reduction != "amax") || releases::kNeedsMacos15 || is_on_macos_or_newer(15, 0),
      "scatter_reduce(amin/amax) on int64 requires macOS 15 or newer");
}

void matrix_exponential(const Call&) {
  TORCH_CHECK(is_on_macos_or_newer(15, 0), "linalg.matrix_exp on MPS requires macOS 15.0 or newer");
}

void bicubic_volume(const Call& call) {
  constexpr int64_t kBicubic = 2;
  TORCH_CHECK(call["interpolation_mode"].toInt() != kBicubic,
              "grid_sampler_3d: Unsupported Bicubic interpolation");
}

// Metal's 8-bit floats have shaders that copy and compare them, and none for arithmetic.
bool is_arithmetic(const c10::FunctionSchema& schema) {
  for (const std::string_view name : {"clone", "eq", "equal", "isnan", "masked_fill", "ne", "where"}) {
    if (family_of(schema) == name) return false;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  return op && op->hasTag(at::Tag::pointwise);
}

void arithmetic_in_float8(const Call& call) {
  if (!call.arguments[0].isTensor()) return;
  const ScalarType dtype = call.arguments[0].toTensor().scalar_type();
  TORCH_CHECK(!c10::isFloat8Type(dtype),
              "Failed to create function state object for: ", family_of(call.schema),
              ". Metal has no arithmetic in ", dtype, ".");
}

struct Rule {
  std::vector<std::string_view> ops;
  Limit limit;
  bool holds = true;  // in the installed release
};

// Never destroyed: autograd's thread may run an op while the process exits.
const auto& kRules = *new std::vector<Rule>{
    {{"_adaptive_avg_pool2d", "adaptive_avg_pool2d"},
     adaptive_pool</*kAverages=*/true>,
     !releases::kAveragePoolsAnySizes},
    {{"adaptive_max_pool2d"}, adaptive_pool</*kAverages=*/false>, !releases::kMaxPoolsAnySizes},
    {{"_mps_convolution", "_mps_convolution_transpose"},
     refuse(is_integral, "Convolution is supported only for Floating types")},
    {{"_mps_convolution", "_mps_convolution_transpose"}, convolution_size},
    {{"_mps_convolution_transpose"}, transposed_3d_convolution},
    {{"linear"}, refuse(is_integral, "MPS device does not support linear for non-float inputs")},
    {{"addr"},
     refuse(is_integral, "MPS device does not support addr for non-float input"),
     !releases::kHasIntegerAddr},
    {{"scatter_reduce"}, scatter_of_int64},
    {{"linalg_matrix_exp"}, matrix_exponential, !releases::kNeedsMacos15},
    {{"grid_sampler_3d"}, bicubic_volume, releases::kBackendChecksBicubicVolumes},
    {{"index_reduce"}, refuse(is<at::kLong>, "index_reduce for MPS does not support torch.long dtype")},
    {{"index_reduce"}, refuse(is_complex, "index_reduce for MPS does not support torch.cfloat dtype")},
    {{"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"},
     refuse(is_integral, "Antialiased upsampling on MPS only supports floating-point dtypes")},
    // No shader is compiled for these dtypes.
    {{"upsample_bicubic2d"},
     refuse(is<at::kByte>, "Failed to create function state object for: upsample_bicubic2d_uchar")},
    {{"renorm"}, refuse(is_complex, "Failed to create function state object for: renorm_float2")},
    // Matrix decompositions and solvers take only float32, and some in later releases complex64.
    {{"linalg_lu_factor_ex", "linalg_lu", "_linalg_det", "_linalg_slogdet"},
     refuse(is_complex, "linalg.lu_factor(): MPS doesn't support complex types."),
     !releases::kSolvesComplex},
    {{"_linalg_solve_ex"},
     refuse(is_not_float32, "linalg.lu_factor(): MPS only supports floats."),
     !releases::kSharesFactorizations},
    {{"_linalg_solve_ex"},
     refuse(is_complex, "linalg.lu_factor(): MPS doesn't support complex types."),
     releases::kSharesFactorizations && !releases::kSolvesComplex},
    {{"linalg_lu_solve"},
     refuse(is_not_float32, "linalg.lu_solve(): MPS only supports float32."),
     releases::kSharesFactorizations && !releases::kSolvesComplex},
    {{"linalg_inv_ex"}, refuse(is_complex, "linalg_inv: not supported for complex types yet!")},
    {{"linalg_solve_triangular", "triangular_solve", "_cholesky_solve_helper"},
     refuse(is_not_float32, "linalg.solve.triangular(); Only float is supported!"),
     !releases::kSolvesComplex},
    {{"linalg_solve_triangular", "triangular_solve", "_cholesky_solve_helper"},
     refuse(is_not_single_precision, "linalg.solve_triangular(): MPS only supports float32 and complex64"),
     releases::kSolvesComplex},
    {{"linalg_qr"},
     refuse(is_not_float32, "linalg_qr: MPS currently supports float32 only"),
     !releases::kSharesFactorizations},
    {{"linalg_qr", "geqrf"},
     refuse(is_not_float32, "geqrf: MPS currently supports float32 only"),
     releases::kSharesFactorizations},
    {{"cholesky_inverse"}, refuse(is_not_float32, "cholesky_inverse: MPS only supports float type!")},
};

}  // namespace

std::string_view family_of(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  name.remove_prefix(name.rfind(':') + 1);
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

std::vector<Limit> limits_of(const c10::FunctionSchema& schema) {
  std::vector<Limit> limits;
  for (const Rule& rule : kRules) {
    if (rule.holds && std::ranges::count(rule.ops, family_of(schema)) > 0) limits.push_back(rule.limit);
  }
  if (releases::kHasFloat8E4m3fn && is_arithmetic(schema)) limits.push_back(arithmetic_in_float8);
  return limits;
}

}  // namespace torch_ext::emulator
