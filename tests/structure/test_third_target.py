"""A target that the package has never heard of is tuned, checked, stored and served like its own."""

import pytest
import python_target
import torch
from helpers import assert_matches

import torch_autosched as tas
from torch_autosched.search.targets.registry import register_target


def test_it_tunes_a_matmul_in_the_real_workers(database):
    a, b = torch.randn(8, 6), torch.randn(6, 5)
    (task,) = tas.extract_tasks(torch.mm, (a, b), target="python")
    (result,) = tas.tune(task, trials=4, database=database, library=False, early_stop=False)
    records = tas.SqliteDatabase(database).records(task)
    assert len({record.fingerprint for record in records if record.measurement.time_us}) == result.trials == 4
    assert result.kernel.stage("python").startswith("def kernel(")
    assert_matches(result.kernel(a, b), torch.mm, a, b)


def test_it_runs_in_a_model_and_from_an_exported_file(database, tmp_path, launches):
    def function(a, b):
        return (a @ b).sort().values

    args, options = (torch.randn(8, 6), torch.randn(6, 5)), {"target": "python", "library": False}
    tas.optimize(function, args, trials=0, database=database, **options).export(tmp_path / "kernels.json")
    served = tas.optimize(function, args, kernels=tmp_path / "kernels.json", strict=True, **options)
    assert_matches(served(*args), function, *args)
    assert len(launches) == 1 and "1 tasks for python" in str(served.report)


def test_a_name_that_is_taken_is_refused():
    impostor = type("Impostor", (python_target.PythonBackend,), {"name": "cpu"})
    with pytest.raises(tas.AutoschedError, match="already is a back end named 'cpu'"):
        register_target(impostor(), python_target.PythonTuner())
