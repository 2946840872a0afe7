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
from benchmarks.quantising import quantised
from torch_autosched.graph.runtime import frozen_values
from torch_autosched.search.model import prior
from torch_autosched.search.tuning import scheduler

OURS = "torch-autosched"
RULES_PARTITION, RANDOM_SEARCH = "ours, with the rules' partition", "ours, with random search"
INT8_DYNAMIC, INT8_WEIGHTS, INT4_WEIGHTS = "ours, int8 dynamic", "ours, int8 weights", "ours, 4-bit weights"
IN_32_BITS, INDUCTOR_INT8, ONNX_RUNTIME_INT8 = "ours, read in 32 bits", "max-autotune, int8", "ONNX Runtime, int8"
_TURN_S = 0.15
SPIN_S = 0.06  # thread pools spin after a call, and would take a core from the next rival


def _max_autotune(model, args, options):
    torch._inductor.config.freezing = True
    return torch.compile(model, mode="max-autotune")


def _onnx_runtime(model, args, options, in_int8=False):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, args, path := Path(folder, "model.onnx"), verbose=False)
        if in_int8:
            path = _quantised_by_onnx_runtime(path)
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(session.run(None, {n: x.numpy() for n, x in zip(names, inputs)})[0])


def _quantised_by_onnx_runtime(path):
    """Its products with constant weights, as torchao does: the embeddings stay in float32."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # its quantiser transposes some weights, and then trips over their old shapes
    quantize_dynamic(model, result := path.with_name("int8.onnx"), op_types_to_quantize=["MatMul"], per_channel=True)
    return result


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
    fast = tas.optimize(model, args, verbose=False, **{name: options[name] for name in options.keys() - {"packaged"}})
    if not options.get("packaged"):
        return fast
    with tempfile.TemporaryDirectory() as folder:
        tas.package(fast, path := Path(folder, "model.package"))
        return tas.load(path)


def _random_search(model, args, options):
    """It starts from the analytic estimate's default, and no model ranks its candidates."""
    with (
        patch.object(prior, "packaged_trees", lambda name: None),
        patch.object(scheduler, "EvolutionarySearch", lambda **settings: tas.ReplayTrace()),
    ):
        return _ours(model, args, options)


def _after_quantising(compiler, scheme):
    return lambda model, args, options: compiler(quantised(model, scheme, group_size=64), args, options)


def _in_32_bits(model, args, options):
    """As for weights that were trained in float32, which 16 bits do not hold."""
    for weight in model.parameters():
        weight.detach().mul_(1 + 2**-20)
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
    IN_32_BITS: _in_32_bits,
    INT8_DYNAMIC: _after_quantising(_ours, "int8 dynamic"),
    INT8_WEIGHTS: _after_quantising(_ours, "int8 weights"),
    INT4_WEIGHTS: _after_quantising(_ours, "4-bit weights"),
    INDUCTOR_INT8: _after_quantising(_max_autotune, "int8 dynamic"),
    ONNX_RUNTIME_INT8: partial(_onnx_runtime, in_int8=True),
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
    linears = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    facts["linear_bytes"] = sum(tensor.nbytes for weight in linears for tensor in _plain_tensors(weight))
    facts["frozen_bytes"] = _frozen_bytes(model)
    del model, linears
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return facts


def _plain_tensors(weight):
    names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
    return [getattr(weight, name) for name in names] or [weight]


def _frozen_bytes(model):
    """Of the tensors that freezing has made, beside the model's own."""
    own = {tensor.untyped_storage().data_ptr() for weight in model.parameters() for tensor in _plain_tensors(weight)}
    storages = (tensor.untyped_storage() for tensor in list(frozen_values._shared.values()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr() not in own}.values())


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
