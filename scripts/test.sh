#!/usr/bin/env bash
# Sets up whatever is missing and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

find_python "$ROOT/tests/requirements.txt"
link_package
cd "$ROOT"
"$PYTHON" -m pytest "$@"
