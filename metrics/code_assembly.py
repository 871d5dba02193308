"""Assemble a program from the code blocks of a reply: what the tested functions need, without the reply's trials.

A trial is a top-level statement with which the reply tests or demonstrates its own code. EvalPlus drops every top-level
call. Here a statement that may set the functions up, as by filling a table, still runs.
"""

import ast
import builtins
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_FUNCTIONS_AND_CLASSES = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_BUILTINS = frozenset(dir(builtins))
_TRIAL_NAMES = frozenset(("print", "input", "exit", "quit", "unittest", "doctest", "pytest", "timeit", "argparse"))
_TRIAL_ATTRIBUTES = frozenset(("stdin", "stdout", "argv", "exit", "testmod"))
_MAX_HELPERS = 100  # Followed from one statement, so that the time stays linear in a reply's length.


@dataclass(frozen=True, eq=False)
class _Statement:
    node: ast.stmt
    source: str
    block: int  # 0 is the main block. Earlier ones are negative.
    binds: frozenset[str]  # Global names that the statement assigns, defines or imports.
    reads: frozenset[str]  # Global names that the statement mentions, also in function bodies.
    changes: frozenset[str]  # Global names that the statement may assign or mutate, also in function bodies.
    stores: frozenset[str]  # The names in `changes` that get an item or an attribute assigned.
    calls: frozenset[str]
    looks_like_trial: bool

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _FUNCTIONS_AND_CLASSES + _IMPORTS)


def global_names(source: str) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Return the global names that the top level binds, that any scope reads, and that functions assign."""
    with warnings.catch_warnings(action="ignore"):
        top = symtable.symtable(source, "solution.py", "exec")
    inner, tables = [], top.get_children()
    while tables:
        table = tables.pop()
        tables += table.get_children()
        inner += [each for each in table.get_symbols() if each.is_global()]
    return (
        frozenset(each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()),
        frozenset(each.get_name() for each in (*top.get_symbols(), *inner) if each.is_referenced()),
        frozenset(each.get_name() for each in inner if each.is_assigned()),
    )


def assemble(
    earlier: Sequence[list[ast.stmt]], main: list[ast.stmt], later: Sequence[list[ast.stmt]], tested: frozenset[str]
) -> str:
    """Return the source of the main block, with what it lacks from the others. The tests use the names `tested`."""
    blocks = enumerate([*earlier, main, *later], -len(earlier))
    reply = _Reply([_describe(node, number) for number, nodes in blocks for node in nodes], tested)
    return "".join(f"{source}\n" for source in reply.sources())


class _Reply:
    def __init__(self, statements: list[_Statement], tested: frozenset[str]) -> None:
        self._statements = _without_drafts(statements)
        self._functions = {
            each.node.name: each for each in self._statements if isinstance(each.node, _FUNCTIONS_AND_CLASSES)
        }
        self._modules = {name for each in self._statements if isinstance(each.node, _IMPORTS) for name in each.binds}
        bound = {name for each in self._statements for name in each.binds}
        self._targets = (tested & bound) - self._modules
        self._code = self._targets | self._functions.keys() | self._modules
        self._helpers = {each: self._helpers_of(each) for each in self._statements if not each.is_definition}
        self._sources_of: dict[str, list[_Statement]] = defaultdict(list)
        for each in self._statements:
            for name in each.binds if each.is_definition else self._effects(each):
                self._sources_of[name].append(each)
        decorated = [each for each in self._statements if getattr(each.node, "decorator_list", None)]
        self._needed = self._closure(tested)
        self._data = self._needed - self._functions.keys() - self._modules - (_BUILTINS - bound)
        # A decorator that the functions depend on may register what it decorates.
        self._registered = {each for each in decorated if self._registers(each)}
        self._needed |= self._closure(name for each in self._registered for name in each.reads)

    def sources(self) -> list[str]:
        """Return the statements to run, in order."""
        trials = {each for each in self._helpers if self._tries_target(each)}
        first_trial = {
            each.block: index for index, each in reversed(list(enumerate(self._statements))) if each in trials
        }
        kept: dict[_Statement, str] = {}
        bound: set[str] = set()
        for index, each in enumerate(self._statements):
            # A statement after a trial, or in another block that has a trial, is part of a usage example.
            in_example = each.block in first_trial and (each.block != 0 or index > first_trial[each.block])
            if each.is_definition:
                is_kept = each.block == 0 or self._is_wanted(each)
                is_sure = each.block == 0
            else:
                is_kept = self._sets_up(each) and not (in_example and self._alters(each, bound))
                is_sure = each.block == 0 and not (in_example or each in trials or self._looks_like_trial(each))
                is_sure = is_sure and not self._effects(each).isdisjoint(self._needed)
            if is_kept:
                kept[each] = each.source if is_sure else _ignoring_errors(each.source)
                bound |= each.binds
        # Functions that the kept statements call may be defined in another block.
        called = self._closure(name for each in kept if not each.is_definition for name in each.reads)
        for each in self._statements:
            if each.is_definition and each not in kept and each.binds & called:
                kept[each] = _ignoring_errors(each.source)
        return [kept[each] for each in self._in_order([each for each in self._statements if each in kept])]

    def _is_wanted(self, definition: _Statement) -> bool:
        is_import = isinstance(definition.node, _IMPORTS)
        return is_import or definition in self._registered or not definition.binds.isdisjoint(self._needed)

    def _registers(self, definition: _Statement) -> bool:
        decorators = [_root(each) for each in getattr(definition.node, "decorator_list", ())]
        helpers = [self._functions[name] for name in decorators if name in self._functions]
        return not self._needed.isdisjoint([*decorators, *(name for each in helpers for name in each.changes)])

    def _sets_up(self, statement: _Statement) -> bool:
        """Return whether a top-level statement may change what the tested functions do."""
        parts = [statement, *self._helpers[statement]]
        effects, reads = self._effects(statement), {name for each in parts for name in each.reads}
        if statement.binds & _BUILTINS and (statement.block or self._tries_target(statement)):
            return False  # An example's `max = largest(numbers)` would hide the built-in function.
        if self._tries_target(statement):
            extends_target = any(each.stores & self._targets for each in parts)
            return bool(effects & self._data) or extends_target or _is_warm_up(statement)
        if (effects & self._needed) - self._modules or (self._helpers[statement] and reads & self._data):
            return True
        if self._looks_like_trial(statement):
            return False
        if statement.block:
            return isinstance(statement.node, ast.Expr | ast.Assign) and bool(statement.changes & self._modules)
        return True

    def _alters(self, statement: _Statement, bound: set[str]) -> bool:
        """Return whether the statement reassigns a name, other than through a set-up function."""
        is_set_up_call = isinstance(statement.node, ast.Expr) and self._helpers[statement]
        changed = (statement.binds | statement.changes) - self._modules
        return not is_set_up_call and any(name in bound or name in _BUILTINS for name in changed)

    def _tries_target(self, statement: _Statement) -> bool:
        """Return whether the statement uses a tested function, other than to wrap it as `f = cache(f)` does."""
        if statement.binds & self._targets and statement.calls.isdisjoint(self._targets):
            return False
        helpers_read = (name for each in self._helpers[statement] for name in each.reads)
        return not self._targets.isdisjoint([*statement.reads, *helpers_read])

    def _looks_like_trial(self, statement: _Statement) -> bool:
        return any(each.looks_like_trial for each in (statement, *self._helpers[statement]))

    def _effects(self, statement: _Statement) -> frozenset[str]:
        """Return the names that a top-level statement may bind or change, also through the functions it calls."""
        return statement.binds.union(statement.changes, *(each.changes for each in self._helpers[statement]))

    def _helpers_of(self, statement: _Statement) -> list[_Statement]:
        """Return the reply's functions that a statement may call, other than through a tested one."""
        found: dict[str, _Statement] = {}
        names = list(statement.reads)
        while names and len(found) < _MAX_HELPERS:
            name = names.pop()
            if name in self._functions and name not in found and name not in self._targets:
                found[name] = self._functions[name]
                names += found[name].reads
        return list(found.values())

    def _closure(self, names: Iterable[str]) -> set[str]:
        """Return the names, and all names that their values depend on."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                for each in self._sources_of.get(name, ()):
                    is_use = not each.is_definition and name in self._code and name not in each.binds
                    waiting += () if is_use and not isinstance(each.node, ast.Assign) else each.reads
        return found

    def _in_order(self, statements: list[_Statement]) -> list[_Statement]:
        """Put other blocks' statements before the main block, except those that need a name from the main block."""
        others = [each for each in statements if each.block]
        ranks = {each: 0 if others and isinstance(each.node, _IMPORTS) else 2 for each in statements}
        missing = {name for each in statements if each.block == 0 for name in each.binds} - self._modules
        for each in others:
            needs = self._needs_to_run(each)
            ranks[each] = 3 if needs & missing else int(bool(needs) or not each.is_definition)
            missing |= each.binds if needs & missing else set()
        return sorted(statements, key=ranks.__getitem__)

    def _needs_to_run(self, statement: _Statement) -> set[str]:
        """Return the names that must be bound before a statement runs. A function's body runs later."""
        if isinstance(node := statement.node, _FUNCTIONS):
            header = [*node.decorator_list, node.args, *filter(None, [node.returns])]
            return {each.id for part in header for each in ast.walk(part) if isinstance(each, ast.Name)} - _BUILTINS
        return {name for each in (statement, *self._helpers.get(statement, ())) for name in each.reads}


def _without_drafts(statements: list[_Statement]) -> list[_Statement]:
    """Drop other blocks' versions of what the main block binds, and placeholders that another block fills in."""
    filled = {name for each in statements if not _is_placeholder(each.node) for name in each.binds}
    statements = [each for each in statements if not (_is_placeholder(each.node) and each.binds <= filled)]
    own = {name for each in statements if each.block == 0 and _names_something(each.node) for name in each.binds}
    return [each for each in statements if each.block == 0 or not (_names_something(each.node) and each.binds & own)]


def _names_something(node: ast.stmt) -> bool:
    return isinstance(node, (*_FUNCTIONS_AND_CLASSES, ast.Assign, ast.AnnAssign))


def _is_placeholder(node: ast.stmt) -> bool:
    return isinstance(node, _FUNCTIONS) and all(
        isinstance(each, ast.Pass) or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in node.body
    )


def _is_warm_up(statement: _Statement) -> bool:
    """Return whether the statement is a loop of bare calls, which fills a cache."""
    match statement.node:
        case ast.For(iter=ast.Call(func=ast.Name(id="range")), body=[ast.Expr(value=ast.Call())]):
            return statement.block == 0 and not statement.looks_like_trial
    return False


def _describe(node: ast.stmt, block: int) -> _Statement:
    source = ast.unparse(node)
    binds, reads, assigned = global_names(source)
    nodes = list(ast.walk(node))
    calls = [each.func for each in nodes if isinstance(each, ast.Call)]
    stores = [each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)]
    stored = reads & {_root(each) for each in stores if not isinstance(each, ast.Name)}
    changed = assigned | stored | (reads & {_root(each) for each in calls if not isinstance(each, ast.Name)})
    has_trial_syntax = any(
        isinstance(each, ast.Assert) or (isinstance(each, ast.Attribute) and each.attr in _TRIAL_ATTRIBUTES)
        for each in nodes
    )
    called = reads & {_root(each) for each in calls}
    is_trial = has_trial_syntax or bool(reads & _TRIAL_NAMES)
    return _Statement(node, source, block, binds, reads, changed, stored, called, is_trial)


def _root(node: ast.AST) -> str | None:
    """Return the name with which an expression such as `table[key].append` starts."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _ignoring_errors(source: str) -> str:
    """Wrap the statement in a `try`. If it fails and the functions depend on it, the tests fail instead."""
    if source.startswith("from __future__"):
        return source
    guarded = ast.parse("try: pass\nexcept BaseException: pass")
    guarded.body[0].body = ast.parse(source).body  # type: ignore[attr-defined]
    return ast.unparse(guarded)
