"""Measurement: counters, tasks, scorers, intervals, tables and plots. Imports nothing else of the project."""

import importlib

if __name__ == "metrics":  # Its own name is acdir_server.metrics, and it must not load twice.
    importlib.import_module("acdir_server.imports").use_package_module(__name__)
