"""The operators that the first release made tasks of. Its files know nothing of a model's other operators."""

# It also had `flip` and `repeat`, but only for fixed sizes.
_NAMES = """
    _adaptive_avg_pool2d _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _safe_softmax
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _softmax _softmax_backward_data _to_copy _transformer_encoder_layer_fwd
    abs add addcdiv addcmul addmm all amax amin any argmax argmin avg_pool2d avg_pool2d_backward baddbmm bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm cat ceil celu clamp clamp_max clamp_min clone constant_pad_nd
    convert_element_type convolution convolution_backward copy cos cudnn_batch_norm cudnn_batch_norm_backward div dot
    elu elu_backward embedding eq erf exp exp2 expm1 floor floor_divide gather ge gelu gelu_backward glu gt hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward index index_select isnan le leaky_relu
    leaky_relu_backward log log10 log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill max
    max_pool2d_with_indices max_pool2d_with_indices_backward maximum mean min minimum mish mish_backward mm mse_loss
    mse_loss_backward mul mv native_batch_norm_backward native_dropout_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward ne neg nll_loss2d_forward nll_loss_backward
    nll_loss_forward pow reciprocal relu remainder rsqrt rsub select_backward sigmoid sigmoid_backward sign silu
    silu_backward sin slice_backward softplus softplus_backward sqrt stack std std_mean sub sum tanh tanh_backward
    threshold threshold_backward tril triu var var_mean where
"""
OPERATORS = frozenset(_NAMES.split())
