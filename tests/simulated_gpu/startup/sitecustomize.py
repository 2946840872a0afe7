"""Python runs this as it starts, in workers too. It attaches the simulator right after torch or Triton is imported."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
ATTACHMENTS = {"torch": "simulated_gpu.aten", "triton.compiler.compiler": "simulated_gpu.launches"}


class Attaching:
    """An import finder that finds nothing itself, and adds a step to two modules' loading."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in ATTACHMENTS or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_and_attach(module):
            load(module)
            importlib.import_module(ATTACHMENTS[name]).attach(module)

        spec.loader.exec_module = load_and_attach
        return spec


# By its path, since putting the tests' folder on sys.path would shadow a script's own modules.
package = importlib.util.spec_from_file_location("simulated_gpu", PACKAGE / "__init__.py")
sys.modules["simulated_gpu"] = importlib.util.module_from_spec(package)
sys.meta_path.insert(0, Attaching)
