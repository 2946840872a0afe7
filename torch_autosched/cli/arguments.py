"""The commands and their arguments. It imports no torch, so that --help answers at once."""

from __future__ import annotations

import argparse
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Sequence

from torch_autosched import __version__
from torch_autosched.lowering.backends.registry import BACKENDS, architectures

PROGRAM = "torch-autosched"
STAGES = ("trace", "nest", "source", "triton", "ttir", "ttgir", "llir", "ptx", "amdgcn", "c")
_MODEL = "file.py:function, which returns (model, args) or (model, args, kwargs); a .pt2 file; or a Hugging Face model"
_SOURCE = "an exported file, a database, or a model as for tune (default: the database)"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2 --input input_ids=1x128 --input attention_mask=1x128"


def parsed(arguments: Sequence[str]) -> argparse.Namespace:
    names_a_script = any(argument.partition("=")[0] == "--script" for argument in arguments)
    end = arguments.index("--") if names_a_script and "--" in arguments else len(arguments)
    settings = (top := parser()).parse_args(arguments[:end])
    if "script" in settings and (settings.script is None) == (settings.model is None):
        top.error("tune takes either a MODEL or --script FILE")
    settings.script_arguments = list(arguments[end + 1 :])
    return settings


def parser() -> ArgumentParser:
    top = ArgumentParser(prog=PROGRAM, description="Tune a PyTorch model's operators once, and serve the winners.")
    top.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: str, purpose: str, *examples: str) -> ArgumentParser:
        name = run.rpartition(":")[2]
        one = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog="\n".join(["examples:", *(f"  {PROGRAM} {name} {example}" for example in examples)]),
            formatter_class=RawDescriptionHelpFormatter,
        )
        one.add_argument("--json", action="store_true", help="print the result as JSON")
        one.add_argument("--traceback", action="store_true", help="show where an error came from")
        one.set_defaults(run=run)
        return one

    tune = command(
        "tuning:tune",
        "search for a model's kernels, going on from what the database holds",
        "model.py:build --budget 120 -o model.kernels.json",
        "model.pt2 --trials 200 --html report.html",
        _MINILM,
        "--script train.py -o train.kernels.json -- --steps 1",
    )
    tune.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
    script = (
        "in the place of a model: run this program, and tune its kernels under triton.autotune; -- starts its arguments"
    )
    tune.add_argument("--script", metavar="FILE", help=script)
    workspace = "with --script: a kernel's parameter whose contents may differ between configs; repeat it for each"
    tune.add_argument("--unchecked", metavar="NAME", action="append", help=workspace)
    tune.add_argument("-o", "--output", metavar="FILE", help="export the model's kernels to this file")
    tune.add_argument("--html", metavar="FILE", help="save the report as a page")
    _add_options(tune, searches=True)

    report = command("tuning:report", "show what was tuned", "", "model.kernels.json --html report.html")
    report.add_argument("source", metavar="SOURCE", nargs="?", help=_SOURCE)
    report.add_argument("-o", "--output", "--html", dest="html", metavar="FILE", help="save the report as a page")
    _add_options(report)

    show = command(
        "tuning:show", "print one task's trace or code", "addmm_gelu", "addmm model.kernels.json --stage ptx"
    )
    show.add_argument("task", metavar="TASK", help="its name or its key, or the start of either")
    show.add_argument("source", metavar="SOURCE", nargs="?", help=_SOURCE)
    show.add_argument("--stage", choices=STAGES, default="trace", help="what to print (default: trace)")
    show.add_argument("--on", metavar="TEXT", default="", help="a part of the target's key, if it has several")
    _add_options(show)

    export = command(
        "tuning:export",
        "write tuned kernels to one file, keeping the best for each task and target",
        "-o all.kernels.json",
        "model.py:build -o model.kernels.json --sources tuned/",
        "h100.kernels.json a100.sqlite -o both.kernels.json",
    )
    export.add_argument("inputs", metavar="SOURCE", nargs="*", help=_SOURCE)
    export.add_argument("-o", "--output", metavar="FILE", help="the file to write, or a database to merge them into")
    export.add_argument("--sources", metavar="FOLDER", help="write Triton or C that runs without this package")
    _add_options(export)

    package = command(
        "tuning:package",
        "write a model's graphs, weights and compiled kernels to one file, after tuning it unless --kernels is given",
        "model.pt2 --freeze -o model.package",
        "model.py:build --kernels model.kernels.json -o model.package",
    )
    package.add_argument("model", metavar="MODEL", help=_MODEL)
    package.add_argument("-o", "--output", metavar="FILE", required=True, help="the package to write")
    package.add_argument("--kernels", metavar="FILE", default=SUPPRESS, help="use this exported file, strictly")
    _add_options(package, searches=True)

    verify = command(
        "verifying:verify",
        "check that an exported file covers a model and gives its results; this fills the compile cache",
        "model.kernels.json model.py:build",
    )
    verify.add_argument("kernels", metavar="FILE", help="an exported file")
    verify.add_argument("model", metavar="MODEL", help=_MODEL)
    verify.add_argument("--tolerance", type=float, help="the relative error allowed against eager (default: by dtype)")
    _add_options(verify, stores=False)

    bench = command(
        "timing:bench",
        "time a model against eager and torch.compile, after tuning it unless --kernels or --trials 0 is given",
        "model.py:build --kernels model.kernels.json",
    )
    bench.add_argument("model", metavar="MODEL", help=_MODEL)
    bench.add_argument("--kernels", metavar="FILE", default=SUPPRESS, help="use this exported file")
    bench.add_argument("--turns", type=int, default=30, help="how often each is timed (default: 30)")
    modes = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "off")
    bench.add_argument("--compile-mode", choices=modes, default="default", help="torch.compile's mode, or off")
    _add_options(bench, searches=True)

    doctor = command("doctor:doctor", "show versions, devices, the compiler and the cache", "", "--clear-cache")
    doctor.add_argument("--clear-cache", action="store_true", help="delete compiled kernels; measurements are kept")
    return top


def _add_options(command: ArgumentParser, searches: bool = False, stores: bool = True) -> None:
    """An option that is not given is left out of the settings, so that its default is the library's."""
    add = command.add_argument_group("a Hugging Face model's inputs").add_argument
    shape = (
        "such as input_ids=1x128, input_ids=1..32x1..512 or pixel_values=8x3x224x224:float16; repeat it for each input"
    )
    add("--input", "--shape", action="append", default=[], metavar="[NAME=]SHAPE[:DTYPE]", help=shape)
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="of its weights (default: as they were saved)")

    add = command.add_argument_group("options", argument_default=SUPPRESS).add_argument
    add("--target", choices=("auto", *BACKENDS), help="where kernels run (default: where the tensors are)")
    add("--arch", help=f"the GPU whose limits Triton kernels respect: this one, or {', '.join(architectures())}")
    add("--freeze", action="store_true", help="promise that weights are constant; the same when tuning and serving")
    add("--dynamic", action=BooleanOptionalAction, help="make sizes arguments of the kernels, as in torch.compile")
    add("--library", action=BooleanOptionalAction, help="let PyTorch's own kernels compete (default: yes)")
    add(
        "--cuda-graphs",
        action=argparse.BooleanOptionalAction,
        help="run inference as CUDA graphs; by default, where that measures faster",
    )
    if stores:
        add("--database", metavar="FILE", help="where measurements are kept (default: in the cache folder)")
    if searches:
        add("--budget", "--budget-s", dest="budget_s", type=float, metavar="SECONDS", help="of search (default: 60)")
        add("--trials", type=int, metavar="N", help="the most candidates to measure")
        add("--seed", type=int, metavar="N", help="seeds the search (default: 0)")
        add("--start-from", metavar="FILE", help="an exported file or a database, whose winners are tried first")
        add("--scheduler", choices=("gain", "round_robin"), help="which task gets the next round (default: gain)")
        add("--early-stop", action=BooleanOptionalAction, help="leave tasks that have converged (default: yes)")
        add("--ray-address", metavar="ADDRESS", help="measure on this Ray cluster: auto or host:port (default: here)")
        add("-q", "--quiet", dest="verbose", action="store_false", help="show no progress")
