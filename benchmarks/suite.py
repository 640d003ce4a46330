"""Runs the cases behind the documentation's tables on the importable `deep_ep` module.

Run it once with expertd's module and once with DeepEP's, on one machine, and then run report.py.
The ranks share a GPU of 132 SMs, so it needs MPS. layer.py describes the measurements.
"""

import argparse
import sys
from pathlib import Path

from case import SUITE
from launch import launch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for each case")
    sys.exit(0 if launch(SUITE, parser.parse_args().output) else 1)


if __name__ == "__main__":
    main()
