"""`batchline run`: Python itself runs the program, and installs our loader once it imports torch.

That is arranged through the environment, so it reaches every Python process that is started.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).with_name("startup")


def run(arguments: Sequence[str], *, check: bool, report: bool) -> NoReturn:
    """Become `python *arguments`."""
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    wishes = ",".join(["install", *["check"] * check, *["report"] * report])
    environment = {**os.environ, "PYTHONPATH": path, "BATCHLINE_RUN": wishes}
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
