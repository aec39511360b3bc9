"""The command line: run the selected suites and save their measurements."""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path

from benchmarks import machine
from benchmarks.harness.report import encode_result
from benchmarks.harness.runner import SuiteSkippedError
from benchmarks.suites import SUITES
from benchmarks.trainers import PEERS


def split_names(text: str) -> list[str]:
    return text.split(",")


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer >= 1, got {text}")
    return int(text)


def find_source_directory(text: str) -> Path:
    """Return the directory that contains the deltaprop package: `text` or its src subdirectory."""
    for directory in Path(text, "src"), Path(text):
        if (directory / "deltaprop" / "__init__.py").is_file():
            return directory.resolve()
    raise argparse.ArgumentTypeError(f"{text} contains neither src/deltaprop nor deltaprop")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", epilog="docs/benchmarks.md describes the suites.")
    add = parser.add_argument
    add("suites", nargs="*", default=list(SUITES), metavar="SUITE", help=f"default: {' '.join(SUITES)}")
    add("--only", type=split_names, metavar="A,B", help="run only these cases; an unknown name lists them")
    add("--match", default="", metavar="TEXT", help="run only the benchmarks whose label contains TEXT")
    add("--baseline", type=find_source_directory, metavar="DIRECTORY", help="also time this checkout of deltaprop")
    add("--peers", type=split_names, default=list(PEERS), metavar="A,B",
        help=f"peers of the epoch, random and layers suites (default: {','.join(PEERS)})")  # fmt: skip
    add("--no-peers", dest="peers", action="store_const", const=[], help="time no peer in any suite")
    add("--rounds", type=parse_positive_integer, help="samples of each implementation (the first may compile kernels)")
    add("--tables-directory", type=Path, default=os.environ.get("TABLES_DIR") or None, metavar="DIRECTORY",
        help="the six files of the `ten` case of `tables` (default: $TABLES_DIR, or else it is skipped)")  # fmt: skip
    add("--mnist", type=Path, default=os.environ.get("MNIST_DIR") or None, metavar="DIRECTORY",
        help="MNIST's IDX files (default: $MNIST_DIR, or else synthetic data)")  # fmt: skip
    add("--epochs", type=parse_positive_integer, default=5, help="timed epochs, after one warm-up epoch (default: 5)")
    add("--seed", type=int, default=0, help="seed of the random cases (default: 0)")
    add("--cases", type=parse_positive_integer, default=16, help="number of random cases (default: 16)")
    add("--plot", type=Path, metavar="FILE", help="plot the epoch suite, or the analysis suite's finite_differences")
    add("--activations", type=Path, metavar="DIRECTORY", help="compare autoencoder quality on these, instead of speed")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    options = parser.parse_args()

    for category, names, choices in ("suite", options.suites, SUITES), ("peer", options.peers, PEERS):
        if unknown := [name for name in names if name not in choices]:
            parser.error(f"unknown {category} {unknown[0]!r}: expected one of {', '.join(choices)}")
    return options


def main() -> None:
    options = parse_options()
    machine.clear_environment_overrides()
    results = {"machine": machine.describe_machine(), "mnist": "real" if options.mnist else "synthetic"}
    for name, value in results["machine"].items():
        print(f"{name}: {value}")
    print("A ratio is that implementation's measurement divided by deltaprop's: above 1x, deltaprop is faster.")
    for name in options.suites:
        print(f"\n== {name} ==", flush=True)
        try:
            results[name] = import_module(f"benchmarks.suites.{name}").run_suite(options)
        except SuiteSkippedError as error:
            print(f"Skipped. {error}")
        except ModuleNotFoundError as error:
            raise SystemExit(f"{error}. Run pip install '.[bench]', or pass --no-peers.") from None
        if options.json:
            options.json.write_text(json.dumps(results, indent=2, default=encode_result) + "\n")
    if results.keys().isdisjoint(options.suites):
        raise SystemExit("No suite was run.")


if __name__ == "__main__":
    main()
