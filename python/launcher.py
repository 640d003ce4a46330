#!/usr/bin/env python
"""Becomes the wheel's native program of the same name as this script.

It is no entry point, since that would import the package, and with it PyTorch.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    package = importlib.util.find_spec("expertd")
    if package is None or package.origin is None:
        sys.exit(f"{sys.executable} cannot find the package expertd: install it again")
    program = Path(package.origin).parent / "_native" / "bin" / Path(__file__).resolve().name
    # Python ignores these, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # `expertctl run` goes on in Python, and needs the one that has this package.
    os.environ["EXPERTD_PYTHON"] = sys.executable
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
