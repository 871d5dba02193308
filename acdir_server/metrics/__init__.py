"""Measurement: counters, tasks, scorers, intervals, tables and plots. Imports nothing else of the project."""

from pathlib import Path

if not Path(__file__).with_name("item.py").exists():  # A wheel has the modules here, and a checkout at its top level.
    __path__ = [str(Path(__file__).parents[2] / "metrics")]
