import json
import lzma
import sqlite3

from helpers import run_python


def test_the_gpu_check_can_be_rehearsed_on_the_cpu(tmp_path):
    output = tmp_path / "check.json"
    run_python("-m", "benchmarks.gpu_check", "--target", "cpu", "--size", 128, "--trials", 0, "--output", output)
    results = json.loads(output.read_text())
    assert (results["device"], results["tests"], len(results["workloads"])) == ("cpu", "not run", 5)
    assert all(row["eager_ms"] > 0 and row["tuned_ms"] > 0 for row in results["workloads"].values())


def test_the_gpu_suite_resumes_and_keeps_its_measurements(tmp_path):
    """The rivals' steps are marked as done, since Inductor would take a minute."""
    command = ["-m", "benchmarks.gpu_suite", "softmax", "--device", "cpu", "--scale", 64, "--output", tmp_path]
    assert "Run this again" in run_python(*command, "--seconds", 0.1)
    results = json.loads((tmp_path / "results.json").read_text())
    results["workloads"]["softmax"] = {step: {"error": "skipped"} for step in ("inductor", "max-autotune", "compare")}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert "softmax autosched {'seconds'" in run_python(*command, "--trials", 3)
    (tmp_path / "unpacked").write_bytes(lzma.decompress((tmp_path / "measurements.sqlite.xz").read_bytes()))
    assert sqlite3.connect(tmp_path / "unpacked").execute("SELECT count(time_us) FROM measurements").fetchone() == (3,)
