"""Runs the cases behind the documentation's tables on the importable `deep_ep` module.

Run it with expertd's module and with DeepEP's at once, with the same --turns, and then report.py.
The ranks share a GPU of 132 SMs, so it needs MPS. layer.py describes the measurements.
"""

import argparse
import sys
from pathlib import Path

from case import SUITE
from launch import launch
from turns import meet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for each case")
    parser.add_argument("--turns", metavar="NAME", help="take turns with another run of this name")
    arguments = parser.parse_args()
    if arguments.turns:
        meet(arguments.turns)
    sys.exit(0 if launch(SUITE, arguments.output) else 1)


if __name__ == "__main__":
    main()
