"""`--config`: a YAML file of long flags, read through the command's own parser."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from acdir_server.commands.flags import explain_unknown
from acdir_server.errors import UsageError

_NULL = "tag:yaml.org,2002:null"
_COMMA_SEPARATED = ("devices", "count_logit_bias")  # Flags that take their several values as one word.


def read_config_file(path: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Return the file's flags as `parser` would store them."""
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"--config {path!r} cannot be read ({error.strerror}). Give a YAML file.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode | None):
        raise UsageError(f"--config {path} holds no flags. Write one on each line, such as `port: 8000`.")
    given = argparse.Namespace()
    for key, value in root.value if root else ():
        try:
            _store(f"--{_text(key).lstrip('-')}", value, parser, given)
        except (UsageError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UsageError(f"{path}, line {key.start_mark.line + 1}: {' '.join(str(error).split())}") from error
    return vars(given)


def _store(flag: str, node: yaml.Node, parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    if flag in ("--config", "--help"):
        raise UsageError(f"{flag} works only on the command line. Delete the line.")
    if not (action := parser._option_string_actions.get(flag)):
        raise UsageError(explain_unknown(parser, [flag]))
    if action.dest in given:
        raise UsageError(f"An earlier line sets {flag} too. Delete one.")
    if node.tag == _NULL:  # Reading it as "not given" would turn an unset variable into a server without its key.
        raise UsageError(f"{flag} has no value. Give one, or delete the line.")
    if action.nargs == 0:
        action(parser, given, [], flag)
        setattr(given, action.dest, getattr(given, action.dest) == _is_on(flag, node))
    elif isinstance(node, yaml.MappingNode):
        setattr(given, action.dest, json.dumps(yaml.SafeLoader("").construct_document(node)))
    else:
        words = [_text(each) for each in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
        if action.nargs is None and len(words) != 1 and action.dest not in _COMMA_SEPARATED:
            raise UsageError(f"{flag} takes one value, not a list.")
        setattr(given, action.dest, words if action.nargs else ",".join(words))


def _text(node: yaml.Node) -> str:
    """Return a scalar as it was typed. YAML's own types would read the key 0123 as 83, and the name `no` as false."""
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError("A list or mapping stands where one value belongs.")
    return str(node.value)


def _is_on(flag: str, node: yaml.Node) -> bool:
    try:
        return TypeAdapter(bool).validate_python(_text(node))
    except ValidationError:
        raise UsageError(f"{flag} is a switch. Give true or false.") from None
