"""The options that Triton's compiler gets, here and in standalone source."""

from __future__ import annotations

from torch_autosched.lowering.backends.triton.gpus import Gpu
from torch_autosched.lowering.codegen.lowered import Launch


def compiler_options(launch: Launch, gpu: Gpu) -> dict[str, int]:
    options = {
        "num_warps": launch.num_warps,
        "num_stages": launch.num_stages,
        # Contracting a * b + c would round a recomputed value differently from its first computation.
        "enable_fp_fusion": launch.fuses_multiplications,
    }
    if launch.has_assertions:  # Triton drops them unless it debugs, and would then test each integer for overflow too
        options |= {"debug": True, "sanitize_overflow": False}
    # NVIDIA's math library would take denormals for zero, unlike in PyTorch. AMD's has no such option.
    return options if gpu.is_amd else options | {"enable_reflect_ftz": launch.flushes_denormals}
