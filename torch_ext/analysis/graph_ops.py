"""The ops for which Metal compiles an MPSGraph, by the release of torch that recorded a profile."""

import re

# Derived from the code of libtorch_cpu.dylib in the macOS wheels of 2.13.0, 2.14.1, 2.15.0 and 2.16.0.
# Start at MPSStream::executeMPSGraph, and follow each call and each taken address backwards. A path ends at a
# function named wrapper_MPS_*, whose name gives the op, or at the kernel of a dispatch stub, such as where's.
#
# An op that reaches one of these through the dispatcher is not listed, since a profile shows the inner op.
# Some listed ops skip the graph for some inputs, as mm does for a vector. pow is left out: before 2.15 it has
# a graph for a tensor exponent, but a profile gives the far commoner x ** 2 the same name.
#
# No release has added an op, so each is listed under the last release in which it has a graph.
_UNTIL = {
    (2, 16): """
        _mps_convolution _mps_convolution_transpose addbmm addbmm_ addmm addmm_ baddbmm baddbmm_ bmm linear mm
        mps_convolution_backward mps_convolution_transpose_backward
    """,
    (2, 15): """
        _batch_norm_with_update _fft_c2c _fft_c2r _fft_r2c _log_softmax_backward_data _lstm_mps
        _native_batch_norm_legit _prelu_kernel _prelu_kernel_backward
        _scaled_dot_product_attention_math_for_mps _softmax_backward_data _unique _unique2
        _weight_norm_interface _weight_norm_interface_backward acosh acosh_ addmv addmv_ addr asinh asinh_
        atanh atanh_ avg_pool2d avg_pool2d_backward batch_norm_backward binary_cross_entropy
        binary_cross_entropy_backward bincount dot frac frac_ hardtanh_backward huber_loss huber_loss_backward
        isin logit lstm_mps_backward max_pool2d max_pool2d_backward max_pool2d_with_indices
        max_pool2d_with_indices_backward mse_loss mse_loss_backward native_batch_norm
        native_batch_norm_backward native_layer_norm_backward pixel_shuffle pixel_unshuffle repeat sgn sgn_
        sign sign_ signbit smooth_l1_loss smooth_l1_loss_backward std_mean threshold threshold_
        threshold_backward unique_consecutive unique_dim_consecutive var_mean vdot
    """,
    (2, 14): """
        _log_softmax _softmax _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward addcdiv
        addcdiv_ addcmul addcmul_ ceil ceil_ constant_pad_nd flip floor floor_ isneginf isposinf logical_and
        logical_or logical_xor logit_backward nll_loss2d_backward nll_loss2d_forward nll_loss_backward
        nll_loss_forward prod reflection_pad1d reflection_pad1d_backward reflection_pad2d
        reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward replication_pad2d
        replication_pad2d_backward replication_pad3d replication_pad3d_backward softplus softplus_backward std
        tanh_backward trunc trunc_ upsample_bilinear2d_backward upsample_linear1d_backward
        upsample_nearest1d_backward upsample_nearest2d_backward var where
    """,
    (2, 13): """
        _upsample_nearest_exact1d _upsample_nearest_exact2d arange conj_physical glu glu_backward index_add
        index_add_ index_select linear_backward linspace log_sigmoid_backward log_sigmoid_forward logical_not
        max median min mish mish_ mish_backward nan_to_num nanmedian range sigmoid_backward upsample_nearest1d
        upsample_nearest2d
    """,
}


def graph_ops(version: object) -> frozenset[str]:
    """The ops' names in a release such as "2.14.1+cpu". A newer or unknown one counts as the newest here."""
    release = max(_UNTIL)
    if stated := re.match(r"(\d{1,9})\.(\d{1,9})", str(version)):
        release = min(release, (int(stated[1]), int(stated[2])))
    return frozenset(f"aten::{op}" for last, ops in _UNTIL.items() if release <= last for op in ops.split())
