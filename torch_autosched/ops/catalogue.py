"""The operators that are defined or decomposed, as a Markdown table. `python -m` on this module prints it."""

from collections import defaultdict

from torch_autosched.ops.decompositions import decompositions
from torch_autosched.ops.definition import DEFINITIONS


def table() -> str:
    rows: dict[str, set[str]] = defaultdict(set)
    for operator, definition in DEFINITIONS.items():
        module = getattr(definition, "func", definition).__module__  # of a `partial`, its function's
        if module.startswith(f"{__package__}."):
            family = module.rpartition(".")[2].replace("_", " ").capitalize()
            rows[family].add(operator.overloadpacket.__name__)
    decomposed = {operator.overloadpacket.__name__ for operator in decompositions() if operator.namespace == "aten"}
    listed = [*sorted(rows.items()), ("Decomposed into these", decomposed)]
    lines = [f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |" for family, names in listed]
    return "\n".join(["| Family | ATen operators |", "|---|---|", *lines])


if __name__ == "__main__":
    print(table())
