"""Run the benchmarks, or those named, and print one table of their latest results."""

import argparse
import importlib
import sys

from benchmarks import results
from benchmarks.workspace import workspace

NAMES = (
    *("silent_oom", "hang", "framework_hang", "planned_stops", "crash"),
    *("beat", "probe", "loop", "attachment", "frameworks", "footprint"),
    *("commands", "usage_dir", "scale", "storage", "data_order", "simulation", "week"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--repeats", type=int, default=3, help="of the slowest; quick ones take a multiple")
    parser.add_argument("--table", action="store_true", help="measure nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    names = options.names or NAMES
    for name in () if options.table else names:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"{name}: {str(benchmark.__doc__).splitlines()[0]}", file=sys.stderr, flush=True)
        with workspace() as folder:
            results.save(name, benchmark.measure(folder, options.repeats))
    print(results.table(names))


if __name__ == "__main__":
    main()
