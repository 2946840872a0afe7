"""Print the folders of the CUDA headers that came with torch and Triton, as the C compiler takes them in CPATH.

torch's come first, so that the library's structures are the ones that torch uses. Triton's add what those include.
"""

import sys
from importlib.util import find_spec
from pathlib import Path


def folder_with(package, header):
    found = find_spec(package)
    for place in found.submodule_search_locations if found else ():
        if Path(place, header).exists():
            return Path(place, header).parent
    sys.exit(f"the simulated GPU needs Triton and torch's build for CUDA 13, and {package}/{header} is missing")


if __name__ == "__main__":
    print(folder_with("nvidia", "cu13/include/driver_types.h"), end=":")
    print(folder_with("triton", "backends/nvidia/include/cuda.h"))
