"""The commands that benchmarks start."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, str(ROOT / "benchmarks")]  # and then the name of a module
