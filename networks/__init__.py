"""Torch modules and their loaders. Imports nothing else of the project."""

import importlib

if __name__ == "networks":  # Its own name is acdir_server.networks, and it must not load twice.
    importlib.import_module("acdir_server.imports").use_package_module(__name__)
