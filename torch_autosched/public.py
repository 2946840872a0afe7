"""Every public name. A program that uses these keeps working in later releases; all else may change."""

from torch_autosched.api import compare, define_task, export, extract_tasks, optimize, package, report, tune
from torch_autosched.autotuning.decorator import autotune, autotune_existing
from torch_autosched.autotuning.settings import AutotuneWarning
from torch_autosched.exports.file import ExportError
from torch_autosched.exports.merging import merge
from torch_autosched.exports.serving import MissingKernelError, MissingKernelWarning
from torch_autosched.faults import FallbackWarning
from torch_autosched.graph.runtime.stamps import refresh_frozen_weights
from torch_autosched.lowering.errors import (
    AutoschedError,
    CompileError,
    DefinitionError,
    DivisorError,
    LoweringError,
    PositionError,
    ScheduleError,
)
from torch_autosched.lowering.ir.tree import Block, Loop
from torch_autosched.lowering.runtime.kernel import Kernel, build
from torch_autosched.lowering.schedule.instruction import BlockRV, ExprRV, LoopRV, Refusal, primitive
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.ops import functions as fn
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.packages.file import PackageError
from torch_autosched.packages.loading import load
from torch_autosched.reporting.report import Report
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.context import SearchStrategy, TuneContext
from torch_autosched.search.knobs.function import KnobResult, tune_knobs
from torch_autosched.search.measure.builder import LocalBuilder
from torch_autosched.search.measure.results import Builder, BuildResult, Measurement, Runner
from torch_autosched.search.measure.runner import LocalRunner
from torch_autosched.search.model.cost_model import CostModel, LightGbmModel
from torch_autosched.search.rules.protocols import Postproc, Rule
from torch_autosched.search.space.generator import RuleSpace, ScheduleFn, SpaceGenerator, default_rules
from torch_autosched.search.space.mutators import Mutator, default_mutators
from torch_autosched.search.space.postprocs import default_postprocs
from torch_autosched.search.store.interface import Database
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.store.schema import DatabaseError
from torch_autosched.search.store.sqlite import SqliteDatabase
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch
from torch_autosched.search.strategy.replay import ReplayFunc, ReplayTrace
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult

__all__ = [
    "AutoschedError",
    "AutotuneWarning",
    "Block",
    "BlockRV",
    "BuildResult",
    "Builder",
    "Candidate",
    "CompileError",
    "CostModel",
    "Database",
    "DatabaseError",
    "DefinitionError",
    "DivisorError",
    "EvolutionarySearch",
    "ExportError",
    "ExprRV",
    "FallbackWarning",
    "Kernel",
    "KnobResult",
    "LightGbmModel",
    "LocalBuilder",
    "LocalRunner",
    "Loop",
    "LoopRV",
    "LoweringError",
    "Measurement",
    "MissingKernelError",
    "MissingKernelWarning",
    "Mutator",
    "OpBuilder",
    "Operand",
    "PackageError",
    "PositionError",
    "Postproc",
    "Record",
    "Refusal",
    "ReplayFunc",
    "ReplayTrace",
    "Report",
    "Rule",
    "RuleSpace",
    "Runner",
    "Schedule",
    "ScheduleError",
    "ScheduleFn",
    "SearchStrategy",
    "SpaceGenerator",
    "SqliteDatabase",
    "Task",
    "Trace",
    "TuneContext",
    "TuneResult",
    "Winner",
    "autotune",
    "autotune_existing",
    "build",
    "compare",
    "default_mutators",
    "default_postprocs",
    "default_rules",
    "define_op",
    "define_task",
    "export",
    "extract_tasks",
    "fn",
    "load",
    "merge",
    "optimize",
    "package",
    "primitive",
    "refresh_frozen_weights",
    "report",
    "tune",
    "tune_knobs",
]
