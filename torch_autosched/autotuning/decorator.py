"""The two public functions. Triton is imported only when one of them is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch_autosched.autotuning.settings import Settings
from torch_autosched.lowering.errors import AutoschedError


def autotune(
    configs: Sequence[Any] | None = None,
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    knobs: Mapping[str, Iterable[Any]] | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """`triton.autotune`, with a search, checks of each config's results, and winners that are kept.

    `knobs` gives each parameter's values, in the place of `configs`. docs/autotune.md lists the `options`, such as
    `trials`, `budget_s` and `reference`.
    """
    from torch_autosched.autotuning.autotuner import Autotuner

    unchecked = Settings.parse(options).unchecked
    if (configs is not None and not isinstance(configs, Sequence)) or (configs and knobs is not None):
        raise AutoschedError("autotune takes either configs, a list of triton.Config, or knobs")

    def decorate(kernel: Any) -> Any:
        if not hasattr(kernel, "arg_names"):
            raise AutoschedError(f"autotune goes above @triton.jit, and {kernel!r} is not such a kernel")
        if unknown := [name for name in unchecked if name not in kernel.arg_names]:
            raise AutoschedError(f"unchecked names {unknown[0]!r}; the parameters are {', '.join(kernel.arg_names)}")
        tritons = (kernel, kernel.arg_names, configs, key, reset_to_zero, restore_value, pre_hook, post_hook)
        further: dict[str, Any] = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph, "do_bench": do_bench}
        further |= {"prune_configs_by": prune_configs_by, "cache_results": cache_results}
        return Autotuner(*tritons, **further, knobs=knobs, options=options)

    return decorate


def autotune_existing(**options: Any) -> None:
    """From now on, every kernel under `triton.autotune` is tuned as under `tas.autotune`, whenever it was imported.

    The `options` also become the defaults of `tas.autotune`.
    """
    from torch_autosched.autotuning.autotuner import take_over

    if "reference" in options:
        raise AutoschedError("a reference belongs to one kernel, so only autotune takes it")
    Settings.parse(options)
    take_over(options)
