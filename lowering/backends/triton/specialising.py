"""Where Triton can give loading and multiplying to different warps. Elsewhere it ignores the request, or fails."""

from typing import NamedTuple

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.ir.tree import Loop, blocks_under, kernel_of, walk


class Specialisation(NamedTuple):
    """What a persistent kernel must be like for that, besides loading through descriptors."""

    warps: tuple[int, ...]
    flatten: int
    may_store_by_tma: bool


def specialisation(target: Target) -> Specialisation | None:
    """As compiling each combination shows. On Hopper, later Tritons need descriptors that the kernel makes itself."""
    capability = gpu_of(target).capability
    if capability // 10 == 10:
        return Specialisation(warps=(4, 8), flatten=1, may_store_by_tma=True)
    if capability == 90 and target.compiler.startswith("3.6."):
        return Specialisation(warps=(4,), flatten=0, may_store_by_tma=False)
    return None


def check_specialised(target: Target, loop: Loop) -> None:
    if (needed := specialisation(target)) is None:
        raise LoweringError(f"this Triton cannot specialise warps on {gpu_of(target).arch}; unannotate warp_specialize")
    settings = {key: value for node in walk(kernel_of(loop)) for key, value in node.annotations.items()}
    products = [block for block in blocks_under(loop) if block.intrinsic and loop.var not in block.reduce_vars]
    fits = settings.get("num_warps", 4) in needed.warps and loop.annotations.get("flatten", 0) == needed.flatten
    fits &= needed.may_store_by_tma or not settings.get("tma_store")
    if not (fits and products and all(block.annotations.get("tma_loads") for block in products)):
        raise LoweringError(f"warp_specialize is for a loop over tiles of a dot with tma_loads, and needs {needed}")
