# Sourced by the other scripts. Sets ROOT, and gives them `find_python` and `link_package`.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TESTED_TORCH=2.13.0
TESTED_TORCHVISION=0.28.0

satisfies() {  # PYTHON REQUIREMENTS_FILE...
  "$1" - "${@:2}" 2>/dev/null <<'END'
import fileinput
from importlib.metadata import version
from packaging.requirements import Requirement

for line in fileinput.input():
    if line.strip() and not line.startswith("#"):
        needed = Requirement(line.strip())
        assert needed.specifier.contains(version(needed.name), prereleases=True)
END
}

# Sets PYTHON to one that has Shardline's requirements and those in the given files. A PYTHON that is set already is
# taken as it is. If neither .venv nor python3 has them, they are installed into .venv.
find_python() {
  local files=("$ROOT/requirements.txt" "$@") venv="$ROOT/.venv/bin/python" candidate
  [ -z "${PYTHON:-}" ] || return 0
  for candidate in "$venv" python3; do
    if satisfies "$candidate" "${files[@]}"; then
      PYTHON=$(command -v "$candidate")
      return 0
    fi
  done
  PYTHON=$venv
  mkdir -p "$ROOT/.venv"
  (
    # Under srun, nodes that share the checkout all come here at once.
    if command -v flock >/dev/null; then flock 9; fi
    satisfies "$venv" "${files[@]}" || install_venv "${files[@]}"
  ) 9>"$ROOT/.venv/lock"
}

install_venv() {  # REQUIREMENTS_FILE...
  local file options=()
  echo "Installing Shardline and its requirements into $ROOT/.venv"
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    ! python3 -m venv --system-site-packages "$ROOT/.venv"; then
    echo "This needs Python 3.10 or later with its venv module (on Debian: apt install python3-venv)." >&2
    return 1
  fi
  satisfies "$PYTHON" <(grep '^torch' "$ROOT/requirements.txt") || "$PYTHON" -m pip install -q "torch==$TESTED_TORCH"
  for file; do options+=(-r "$file"); done
  "$PYTHON" -m pip install -q "${options[@]}" -e "$ROOT"
}

# Makes this checkout importable as `shardline` until the script ends, whatever is installed.
link_package() {
  PACKAGE_PARENT=$(mktemp -d)
  trap 'rm -r "$PACKAGE_PARENT"' EXIT
  ln -s "$ROOT" "$PACKAGE_PARENT/shardline"
  export PYTHONPATH="$PACKAGE_PARENT${PYTHONPATH:+:$PYTHONPATH}"
}
