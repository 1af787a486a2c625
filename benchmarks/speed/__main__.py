"""Measures each row of docs/performance.md, and prints the table."""

import argparse
import platform
import sys
import time
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.harness import CORES

ROWS = (
    "rounds",
    "indicator",
    "argus",
    "contrast",
    "aggregation",
    "interfaces",
    "start-up",
    "scaling",
    "cluster",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs: the ratios mean nothing")
    arguments = parser.parse_args()
    for row in set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row {row!r}; choose from {', '.join(ROWS)}")
    print(f"{CORES} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}\n")
    print("| Work | Measured | Ratio | Target | Met |\n|---|---|---|---|---|", flush=True)
    failed = []
    for row in arguments.rows or ROWS:
        start_time = time.perf_counter()
        try:
            for *cells, is_met in import_module(f"{__package__}.{row.replace('-', '_')}").measure(arguments.quick):
                print("|", " | ".join([*cells, "yes" if is_met else "**no**"]), "|", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(row)
        print(f"({row} took {time.perf_counter() - start_time:.0f} s)", file=sys.stderr)
    print("\nStandalone benchmarks:")
    for script in sorted(Path(__file__).parents[1].glob("[!_]*.py")):
        summary = script.read_text(encoding="utf-8").partition("\n")[0].strip('"')
        print(f"  {sys.executable} benchmarks/{script.name}\n      {summary}")
    if failed:
        sys.exit(f"These rows could not be measured: {', '.join(failed)}")


main()
