"""The functions that users call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from torch_autosched.capture.modes import Modes
from torch_autosched.capture.skeleton import Skeleton
from torch_autosched.capture.wrapper import Wrapper, wrapper_of
from torch_autosched.choices import Choices
from torch_autosched.comparing.example import Example, is_for_training
from torch_autosched.exports.standalone import write_export
from torch_autosched.graph.sizes import Parameters, Sizes
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.files import AnyPath
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.names import Names
from torch_autosched.ops.definition import OpBuilder, Operand
from torch_autosched.options import Options
from torch_autosched.packages.file import PackageError
from torch_autosched.packaging.writing import write_package
from torch_autosched.process_choices import PROCESS_CHOICES
from torch_autosched.reporting.progress import progress_bar
from torch_autosched.reporting.report import Report, show
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.results import WholeRunner
from torch_autosched.search.store.interface import Database, as_store
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult, choose
from torch_autosched.search.tuning.scheduler import tune_tasks
from torch_autosched.session.session import Session
from torch_autosched.session.side_by_side import Comparison, compared
from torch_autosched.workloads.calls import Call
from torch_autosched.workloads.declared import declared_kind
from torch_autosched.workloads.preparing import Workload, for_a_workload, for_declared_ranges

_PARTS = [part.name for part in fields(TuneContext) if part.name not in ("task", "seed")]
_ONLY_FOR_MODELS = ("exact_random", "compact_weights", "dynamic", "exclude", "schedules", "search_graph")


def optimize(
    model: Any,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    workload: Workload | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    """Tune a module or function for calls like `model(*args, **kwargs)`, and return it with the winners in place.

    `dynamic_shapes` gives those calls ranges of sizes, as in `torch.export`. In the place of them all, a `workload`
    is a function that takes the model and uses it as production will.

    The result shares the model's parameters, and has a `report` and an `export` method. Tuning runs on copies,
    so the model, the inputs and the random state stay as they were.
    """
    if workload is not None and (args or kwargs or dynamic_shapes is not None):
        raise AutoschedError("a workload takes the place of args, kwargs and dynamic_shapes; pass it alone")
    if not (workload is None or callable(workload)):
        raise AutoschedError(f"workload must be a function that takes the model, not {type(workload).__name__}")
    if args is None and kwargs is None and workload is None:
        raise AutoschedError("optimize needs example args, such as (x,), or a workload")
    args = () if args is None else args
    model = _checked(model, args, kwargs)
    session = Session(Options.parse(options, also=["workload", "dynamic_shapes"]), model=model)
    if workload is not None:
        return for_a_workload(model, session, workload).wrap(model)
    modes = replace(Modes.now(model), has_grad=is_for_training(model, args, kwargs or {}))
    # A file that lists no ranges was tuned for the example's own, whatever bounds `mark_dynamic` had given.
    has_ranges = dynamic_shapes is not None or not (server := session.kernels.server) or server.export.ranges
    if has_ranges and (kind := declared_kind(model, Call("", list(args), dict(kwargs or {}), modes), dynamic_shapes)):
        return for_declared_ranges(model, session, kind).wrap(model)

    wrapper, example = Wrapper(model, session), Example(model, args, kwargs or {})
    wrapper.capture(example)
    session.require_tasks_on_its_device()
    wrapper.tune(example)
    wrapper.calls = [Skeleton("", args, kwargs or {}, modes)]
    return wrapper.wrap(model)


def compare(fast: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Call what `optimize` returned, and give each kernel's error and time beside the operators that it replaced.

    The call runs on copies, as tuning does.
    """
    if not hasattr(fast, "_autosched_wrapper"):
        raise AutoschedError(f"compare takes what optimize returned, not {type(fast).__name__}")
    wrapper, example = wrapper_of(fast), Example(_checked(fast, args, kwargs), args, kwargs)

    def with_kernels(model: Any) -> Callable[..., Any]:  # even where the original was faster, and is kept
        return lambda *args, **kwargs: wrapper.run(model, args, kwargs)

    return compared(wrapper.session, partial(example.results, with_kernels))


def package(fast: Any, path: AnyPath) -> None:
    """Write what `optimize` returned to one file, with its graphs, weights and compiled kernels, for `load`."""
    if not hasattr(fast, "_autosched_wrapper"):
        raise PackageError(f"package takes what optimize returned, not {type(fast).__name__}")
    write_package(wrapper_of(fast), fast._autosched_original, path)


def extract_tasks(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    target: str = "auto",
    arch: str | None = None,
    freeze: bool = False,
    dynamic: bool | None = None,
) -> list[Task]:
    """The tasks of `fn(*args, **kwargs)`, deduplicated, heaviest first, at the sizes of these arguments."""
    fn = _checked(fn, args, kwargs)
    options = Options.parse({"target": target, "arch": arch, "freeze": freeze, "dynamic": dynamic})
    session = Session(options, runs_kernels=False)
    Wrapper(fn, session).capture(Example(fn, args, kwargs or {}))
    return session.router.pending_tasks()


def define_task(
    name: str,
    definition: Callable[..., None],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    target: str = "auto",
    arch: str | None = None,
) -> Task:
    """A task from a definition, as `define_op` takes, and from tensors like its inputs and its results."""
    if not inputs or not all(isinstance(tensor, torch.Tensor) for tensor in (*inputs, *outputs)):
        raise AutoschedError("inputs and outputs must be lists of example tensors")
    names, buffer_like = Names(), Parameters(Sizes()).buffer
    op = OpBuilder(name, [partial(buffer_like, name, tensor) for tensor in outputs], inputs[0].device, names)
    buffers = tuple(buffer_like(names.fresh(f"x{position}"), tensor) for position, tensor in enumerate(inputs))
    definition(op, *(Operand(buffer, buffer.shape) for buffer in buffers))
    if len(op.results) < len(outputs):
        raise AutoschedError(f"the definition must call op.result once for each of the {len(outputs)} outputs")
    stored = tuple(dict.fromkeys([*op.results, *(write.source for write in op.writes)]))
    program = Program(name, buffers, tuple(op.computes), stored, writes=tuple(op.writes), scans=tuple(op.scans))
    resolved = Options.parse({"target": target, "arch": arch}).target_for(inputs[0].device)
    return Task(program, resolved, Signature.of(buffers), ops=(name,))


def tune(tasks: Task | TuneContext | Iterable[Task | TuneContext], **options: Any) -> list[TuneResult]:
    """Search, and return one result for each task. `trials` and `budget_s` are totals over them all.

    Any part of a `TuneContext` may be given as an option, for every task; or pass contexts for tasks.
    """
    parts = {name: options.pop(name) for name in _PARTS if name in options}
    if not hasattr(parts.get("database"), "records"):
        options["database"] = parts.pop("database", None)
    settings = Options.parse(options, without=_ONLY_FOR_MODELS, also=[name for name in _PARTS if name != "database"])
    contexts = []
    for number, item in enumerate([tasks] if isinstance(tasks, (Task, TuneContext)) else tasks):
        if not isinstance(item, (Task, TuneContext)):
            raise AutoschedError(f"tune takes tasks from extract_tasks, not {type(item).__name__}")
        context = item if isinstance(item, TuneContext) else TuneContext(item, seed=settings.seed + number)
        contexts.append(replace(context, task=_retargeted(context.task, settings), **parts))

    if server := settings.server():
        results = server.results([context.task for context in contexts])
        server.warn_about(results)
    else:
        results = _searched(contexts, parts.get("database") or settings.open_database(), settings)
    PROCESS_CHOICES.add_tuned(Choices.of(results))
    return results


def _searched(contexts: list[TuneContext], database: Database, settings: Options) -> list[TuneResult]:
    if (budget := settings.budget()).is_spent:
        return [choose(context.task, as_store(context.database or database), settings.library) for context in contexts]
    for target in {context.task.target for context in contexts if context.runner is None}:
        if target.is_on_host or not settings.ray_address:  # a cluster's GPUs need none here
            backend_of(target).require_runnable()
    torch.cuda.empty_cache()  # what PyTorch keeps there for later, a runner may need now
    with settings.workers(contexts) as workers, progress_bar(budget, settings.verbose) as advance:
        runner = WholeRunner(workers.runner)
        contexts = [replace(context, task=runner.on_its_hardware(context.task)) for context in contexts]
        results = tune_tasks(contexts, budget, database, settings.policy(), workers, advance)
    if settings.verbose and results:
        show(Report.of(results))
    return results


def export(path: AnyPath, sources: AnyPath | None = None) -> None:
    """Write every choice that this process has made, in `optimize`, `torch.compile`, `tune` or `autotune`, as JSON.

    `sources` names a folder for the kernels' own source, with launchers that run without this package.
    """
    write_export(PROCESS_CHOICES.export(), path, sources)


def report() -> Report:
    """Everything that `optimize` and `torch.compile` have compiled in this process, and `autotune` has chosen."""
    return Report.viewing(PROCESS_CHOICES.of_models())


def _retargeted(task: Task, settings: Options) -> Task:
    if settings.target in ("auto", task.target.kind) and settings.arch is None:
        return task
    kind = task.target.kind if settings.target == "auto" else settings.target
    device = torch.device(task.target.device, task.target.device_index)
    return replace(task, target=replace(settings, target=kind).target_for(device))


def _checked(model: Any, args: Any, kwargs: Any) -> Any:
    if not callable(model):
        raise AutoschedError(f"expected a module or a function, not {type(model).__name__}")
    if not isinstance(args, tuple):
        raise AutoschedError(f"args must be a tuple, such as (x,), not {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise AutoschedError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return getattr(model, "_autosched_original", model)
