"""What a program can use of the Python code and the commands, as plain data that two versions can compare."""

import argparse
import importlib
import inspect

from pydantic import BaseModel


def parameters(function):
    """As in a signature, without the values: `a, b=, *, c=, **`. None if it has no signature of its own."""
    if isinstance(function, type) and issubclass(function, BaseModel):
        return ["*", *(name + "=" * (not field.is_required()) for name, field in function.model_fields.items())]
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    spelt = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not {"*", "*args"} & set(spelt):
            spelt.append("*")
        variadic = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**"}.get(each.kind)
        spelt.append(variadic or each.name + "=" * (each.default is not each.empty))
    return spelt


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"acdir_server.commands.{command.replace('-', '_')}").add_arguments(parser)
    return sorted(parser._option_string_actions)
