import zipfile
from pathlib import Path

import pytest
import torch
from fixture_model import edited_package
from helpers import on_target, run_python
from torch import nn
from torch.export import Dim

import torch_autosched as tas
from torch_autosched.packages.file import FORMAT_VERSION


class Model(nn.Module):
    """It has frozen values, an operator that stays with PyTorch, a buffer that it writes, and a size as a number."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, extras, scale=2.0):
        self.calls += 1
        y = (self.q(x) @ self.k(x).t()).asinh() * scale + extras["bias"] + self.calls
        return {"y": y.view(len(x) * len(x)), "both": (y.relu(), None)}


def arguments(rows):
    return torch.randn(rows, 16), {"bias": torch.randn(1)}


def packaged(path, target="cpu"):
    model, args = Model().eval(), on_target(target, arguments(5))
    options = {"freeze": True, "library": False, "trials": 0, "database": path.with_name("empty.sqlite")}
    ranges = {"x": {0: Dim("rows", max=20)}}
    fast = tas.optimize(model.to(args[0].device), args, dynamic_shapes=ranges, target=target, **options)
    tas.package(fast, path)
    return fast


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    packaged(path := tmp_path_factory.mktemp("package") / "model.package")
    return path


SERVING = """
import shutil, sys, torch, torch_autosched as tas
assert not any(map(shutil.which, ("gcc", "cc", "clang")))
run = tas.load("model.package")
torch.save([run(*args) for args in torch.load("inputs.pt")], "results.pt")
print([name for name in ("torch._dynamo", "lightgbm", "torch_autosched.search") if name in sys.modules])
"""


@torch.no_grad()
def test_a_process_with_no_compiler_and_no_cache_gets_the_very_same_results(target, tmp_path, launches):
    fast, inputs = packaged(tmp_path / "model.package", target), on_target(target, list(map(arguments, (1, 7, 20))))
    torch.save(inputs, tmp_path / "inputs.pt")
    empty = {name: str(tmp_path / "none") for name in ("PATH", "TORCH_AUTOSCHED_CACHE", "TRITON_CACHE_DIR")}
    assert run_python("-c", SERVING, cwd=tmp_path, **empty).strip() == "[]"
    launches.clear()
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), [fast(*args) for args in inputs], rtol=0, atol=0)
    assert len(launches) >= 2 * len(inputs)


@torch.no_grad()
def test_other_strides_are_refused_where_the_result_depends_on_them(tmp_path, database):
    def function(x):
        return x.as_strided((4,), (1,)) * 2

    x = torch.randn(4, 4)
    tas.package(tas.optimize(function, (x,), trials=0, database=database), tmp_path / "package")
    run = tas.load(tmp_path / "package")
    assert torch.equal(run(x), function(x))
    with pytest.raises(tas.PackageError, match="depend on strides"):
        run(x.t())


def test_it_is_called_like_the_model(package, launches):
    x, extras = arguments(6)
    expected, strided = tas.load(package)(x, extras), x.t().contiguous().t()
    for args, kwargs in [((), {"extras": extras, "x": x}), ((strided, extras, 2.0), {})]:
        torch.testing.assert_close(tas.load(package)(*args, **kwargs), expected, rtol=0, atol=0)
    with torch.autocast("cpu"):
        result = tas.load(package)(x.requires_grad_(), extras)["y"]
    assert launches and torch.equal(result, expected["y"]) and not result.requires_grad


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (arguments(21), r"no graph for x \[21, 16\].*largest is for x \[20, 16\]"),
        ((torch.randn(3, 17), {"bias": torch.randn(1)}), r"no graph for x \[3, 17\]"),
        ((torch.randn(3, 16).double(), {"bias": torch.randn(1)}), "x must be torch.float32 on cpu"),
        ((*arguments(3), 3.0), "was given x, extras.'bias'., scale"),
        ((torch.randn(3, 16), object()), "extras is a object"),
    ],
)
def test_a_call_that_it_does_not_serve_is_refused(args, cause, package):
    with pytest.raises(tas.PackageError, match=cause):
        tas.load(package)(*args)


def test_integers_keep_their_values_in_any_layout_and_other_zeros_are_named(database, tmp_path):
    divisors = torch.arange(1, 13).view(3, 4).T
    tas.package(tas.optimize(lambda x: 24 // (x + x), (divisors,), trials=0, database=database), tmp_path / "a")
    assert torch.equal(tas.load(tmp_path / "a")(divisors), 12 // divisors)
    fast = tas.optimize(lambda x: 24 // x.long(), (divisors.float(),), trials=0, database=database)
    with pytest.raises(tas.PackageError, match="with zeros in the place"):
        tas.package(fast, tmp_path / "b")


def test_a_damaged_or_newer_file_gets_one_line(package, tmp_path):
    whole, path = package.read_bytes(), tmp_path / "other.package"
    with zipfile.ZipFile(package) as archive:
        weights = whole.index(max((archive.read(n) for n in archive.namelist() if "weights/" in n), key=len))
    flipped = whole[:weights] + bytes([whole[weights] ^ 1]) + whole[weights + 1 :]
    newer = edited_package(package, path, lambda manifest: manifest.update(version=FORMAT_VERSION + 1)).read_bytes()
    cases = [(whole[: len(whole) // 2], "truncated"), (flipped, "damaged"), (b"", "truncated"), (newer, "upgrade")]
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(tas.PackageError, match=cause) as raised:
            tas.load(path)
        assert "\n" not in str(raised.value) and path.name in str(raised.value)
    with pytest.raises(tas.PackageError, match="No such file"):
        tas.load(tmp_path / "absent.package")


def test_other_hardware_rebuilds_it_or_says_what_differs(package, tmp_path, monkeypatch, launches):
    foreign = edited_package(
        package, tmp_path / "foreign.package", lambda m: m["needs"]["instructions"].append("avx2048")
    )
    args = arguments(9)
    with pytest.warns(UserWarning, match="rebuilt from their traces, as it needs instructions avx2048"):
        run = tas.load(foreign)
    launches.clear()
    torch.testing.assert_close(run(*args), tas.load(package)(*args))
    assert launches
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path / "none"))
    with pytest.raises(tas.PackageError, match=r"needs instructions avx2048.*cannot be rebuilt here.*C compiler"):
        tas.load(foreign)


class Stateful(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.count = how, 0

    def forward(self, x):
        if self.how == "counter":
            self.count += 1
        else:
            self.last = x.cos()
        return x.sin() + self.count


def with_a_break(x):
    return x.sin() if x.sum().item() > 1e9 else x.cos()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (with_a_break, "it has graph breaks; Dynamo cannot trace it"),
        (nn.Linear(8, 8).train(), "tuned for training"),
        (lambda x: x.mul_(2).sin(), "changes its input x"),
        (lambda x: (x.sin(), Path), "its result.1. is a type"),
        (Stateful("counter").eval(), "such as a counter"),
        (Stateful("attribute").eval(), "keeps a tensor"),
    ],
)
def test_a_model_that_cannot_be_packaged_says_why(model, cause, database, tmp_path):
    fast = tas.optimize(model, (torch.randn(4, 8),), trials=0, database=database)
    with pytest.raises(tas.PackageError, match=cause):
        tas.package(fast, tmp_path / "model.package")
    assert not (tmp_path / "model.package").exists()
