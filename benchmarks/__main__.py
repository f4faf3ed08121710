"""`python benchmarks NAME [ARGUMENTS]` runs a benchmark. Without a name, it lists them."""

import ast
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODULES = {path.stem: path.relative_to(HERE) for path in sorted(HERE.glob("*/**/[a-z]*.py"))}


def listing() -> str:
    suites = {name: (HERE / path).read_text() for name, path in MODULES.items() if path.parts[0] == "suites"}
    summaries = {name: str(ast.get_docstring(ast.parse(source))).splitlines()[0] for name, source in suites.items()}
    return "\n".join([str(__doc__), *(f"  {name:14}{summary}" for name, summary in summaries.items())])


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in MODULES:
        raise SystemExit(listing())
    module = ".".join(MODULES[sys.argv.pop(1)].with_suffix("").parts)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
