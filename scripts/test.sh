#!/usr/bin/env bash
# Sets up whatever is missing and runs the quick tier of the tests, or with --all every one.
# Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

find_python "$ROOT/tests/requirements.txt"
link_package
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE  # or each of hundreds of processes would compile the package again
# A test starts up to 8 ranks of its own, so two tests at a time are enough, and more threads would only spin.
OMP_NUM_THREADS=1 "$PYTHON" -m pytest --numprocesses logical --maxprocesses 2 --dist worksteal "$@"
