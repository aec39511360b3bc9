"""Each module is a suite. Its `run_suite(options)` prints its measurements and returns them for --json."""

from pkgutil import iter_modules

SUITES = [module.name for module in iter_modules(__path__)]
