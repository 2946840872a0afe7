"""Each way to run a workload, in a process of its own, so that its threads and its memory are its own."""

import ctypes
import gc
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import torch_autosched as tas
from benchmarks.cpu.workloads import GROUPS
from torch_autosched.search.model import prior
from torch_autosched.search.tuning import scheduler

OURS = "torch-autosched"
RULES_PARTITION, RANDOM_SEARCH = "ours, with the rules' partition", "ours, with random search"
_TURN_S = 0.15
SPIN_S = 0.06  # thread pools spin after a call, and would take a core from the next rival


def _max_autotune(model, args, options):
    torch._inductor.config.freezing = True
    return torch.compile(model, mode="max-autotune")


def _onnx_runtime(model, args, options):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, args, path := Path(folder, "model.onnx"), verbose=False)
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(session.run(None, {n: x.numpy() for n, x in zip(names, inputs)})[0])


def _openvino(model, args, options):
    import openvino

    # Left to itself, it computes in bfloat16 on a processor that has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, args, path := Path(folder, "model.onnx"), verbose=False)
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return lambda *inputs: torch.from_numpy(request.infer([x.numpy() for x in inputs], **shared)[0])


def _ours(model, args, options):
    return tas.optimize(model, args, verbose=False, **options)


def _random_search(model, args, options):
    """It starts from the analytic estimate's default, and no model ranks its candidates."""
    with (
        patch.object(prior, "packaged_trees", lambda name: None),
        patch.object(scheduler, "EvolutionarySearch", lambda **settings: tas.ReplayTrace()),
    ):
        return _ours(model, args, options)


_COMPILERS = {
    "eager": lambda model, args, options: model,
    "torch.compile": lambda model, args, options: torch.compile(model),
    "max-autotune": _max_autotune,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    OURS: _ours,
    RULES_PARTITION: lambda model, args, options: _ours(model, args, options | {"search_graph": False}),
    RANDOM_SEARCH: _random_search,
}


class Rival:
    """Compiled from empty caches. `facts` has its result, the seconds until that, and the workload's size."""

    def __init__(self, name, group, workload, overrides):
        self._caches = tempfile.TemporaryDirectory()
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self.facts = self._process.submit(_prepare, name, group, workload, overrides, self._caches.name).result()

    def turn(self):
        """The median seconds of a few calls, after one that refills the caches."""
        time.sleep(SPIN_S)
        return self._process.submit(_turn).result()

    def peak_bytes(self):
        """The most that its whole process has held at once since it was ready."""
        return self._process.submit(_peak_bytes).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.shutdown()
        self._caches.cleanup()


_call = None


def _prepare(name, group, workload_name, overrides, caches):
    global _call
    os.environ.update(TORCH_AUTOSCHED_CACHE=caches, TORCHINDUCTOR_CACHE_DIR=caches)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    workload = GROUPS[group][workload_name]
    model, args = workload.make()
    torch.set_grad_enabled(model.training)
    facts = {"weight_bytes": sum(weight.nbytes for weight in model.parameters())}
    start = time.perf_counter()
    _call = partial(workload.step, _COMPILERS[name](model, args, workload.options | overrides), args)
    facts |= {"result": _call().numpy(), "ready_s": time.perf_counter() - start}
    if name == "eager":
        facts["flops"] = _flops(_call)
    elif name == OURS:
        facts["report"] = tas.report().to_dict()
    del model
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return facts


def _flops(call):
    """Of products and convolutions, done the direct way. The counter sees attention only in its plain form."""
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        call()
    return counter.get_total_flops()


def _turn():
    seconds = []
    while len(seconds) < 2 or sum(seconds) < _TURN_S:
        start = time.perf_counter()
        _call()
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def _peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
