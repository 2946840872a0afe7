"""torchao's schemes, by the names that the benchmarks give them."""

import torch


def quantised(model, scheme, group_size=128):
    """The model itself, with its linear layers' weights replaced."""
    from torchao import quantization

    if scheme == "int8 dynamic":
        config = quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    elif scheme == "int8 weights":
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    elif scheme == "float8 dynamic":
        rows = quantization.PerRow()
        config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=rows, set_inductor_config=False)
    elif next(model.parameters()).device == torch.device("cpu"):
        from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

        config = PrototypeInt4WeightOnlyConfig(group_size=group_size, set_inductor_config=False)
    else:
        config = quantization.Int4WeightOnlyConfig(
            group_size=group_size, int4_packing_format="tile_packed_to_4d", set_inductor_config=False
        )
    quantization.quantize_(model, config)
    return model
