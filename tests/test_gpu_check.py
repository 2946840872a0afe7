import json

from helpers import run_python


def test_the_gpu_check_can_be_rehearsed_on_the_cpu(tmp_path):
    output = tmp_path / "check.json"
    run_python("-m", "benchmarks.gpu_check", "--target", "cpu", "--size", 128, "--trials", 0, "--output", output)
    results = json.loads(output.read_text())
    assert (results["device"], results["tests"], len(results["workloads"])) == ("cpu", "not run", 5)
    assert all(row["eager_ms"] > 0 and row["tuned_ms"] > 0 for row in results["workloads"].values())
