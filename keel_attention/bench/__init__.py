"""Benchmarks: the `bench` command, the diagnostics node's comparison and the installer's first run."""

from .command import add_arguments, first_run, quick_comparison, run
from .tuning import tune
