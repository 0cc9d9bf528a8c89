"""Runs the named workloads, or all of them, one after another."""

import subprocess
import sys
from pathlib import Path

known = sorted(path.stem for path in (Path(__file__).parent / "workloads").glob("[a-z]*.py"))
names = sys.argv[1:] or known
if unknown := set(names) - set(known):
    sys.exit(f"no such workload: {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
failed = [
    name
    for name in names
    if subprocess.run([sys.executable, "-m", f"benchmarks.workloads.{name}"]).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
