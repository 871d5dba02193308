"""Compiling a request's grammar in a child process."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from acdir_server.errors import OverloadedError, RequestError
from acdir_server.settings.constraints import StructuredOutputs
from acdir_server.text.grammar import limits
from acdir_server.text.grammar.process import ForkServer, Process, ProcessEndedError
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.tokenizer import Tokenizer

_PROCESS_BYTES = 8 * 2**20  # The memory charged for a process, in addition to its grammar.
_TOO_COSTLY = f"it is too complex to compile in {limits.COMPILE_S:g} s and {limits.MEMORY_BYTES // 2**30} GiB"
_TOO_SLOW = (
    f"finding its next token took over {limits.TOKEN_S:g} s or {limits.MEMORY_BYTES // 2**30} GiB, or over "
    f"{limits.MEAN_TOKEN_S:g} s on average"
)


Constraint = StructuredOutputs | ReplyFormat


def refusal(cause: str, field: str = "structured_outputs") -> RequestError:
    return RequestError(f"The reply cannot be held to this form: {cause:.400}. Correct or simplify it.", field)


class CompiledGrammar:
    """The child process for one request's cursors. If the process was stopped after compiling, `call` recompiles."""

    def __init__(self, compiler: "GrammarCompiler", constraint: Constraint) -> None:
        self._compiler, self._constraint = compiler, constraint
        self._process: Process | None = None
        self._failure: str | None = None
        self._cancelled = False
        self.field = "tools" if isinstance(constraint, ReplyFormat) and constraint.calls else "structured_outputs"

    def start(self, seconds: float) -> int | None:
        """Compile the grammar. Return its memory in bytes, or None if compiling exceeded a limit."""
        self._process = process = Process()
        if self._cancelled:
            return None
        self._compiler.fork_server.fork(process)
        form = self._constraint
        sent = form if isinstance(form, ReplyFormat) else form.model_dump(exclude_none=True)
        try:
            return int(self._checked(process.call(sent, seconds)))
        except ProcessEndedError:
            return None

    def stop(self) -> None:
        self._process = None

    def cancel(self) -> None:
        self._cancelled = True
        if process := self._process:
            process.cancel()

    def fail(self, cause: str) -> RequestError:
        """Make every later call fail too, and return the error."""
        self._failure, self._process = cause, None
        return refusal(cause, self.field)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `matching.Matcher`."""
        if self._failure:
            raise refusal(self._failure, self.field)
        if not self._process and self.start(limits.COMPILE_S) is None:
            raise self.fail(_TOO_COSTLY)
        try:
            return self._checked(self._process and self._process.call(method, *arguments))
        except ProcessEndedError:
            raise self.fail(_TOO_SLOW) from None

    def _checked(self, reply: Any) -> Any:
        if isinstance(reply, ValueError):
            raise self.fail(str(reply))
        return reply


class Grammar:
    """A request's constraint. It is pickled without its compiled form, so another process compiles it again."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self._compiler: GrammarCompiler | None = None
        self._unused: CompiledGrammar | None = None
        self._in_use: weakref.ref[CompiledGrammar] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self.constraint,)

    def bind(self, compiler: "GrammarCompiler") -> CompiledGrammar:
        """Return the object that `compiler` compiles this grammar into."""
        self._compiler = compiler
        self._unused = self._unused or CompiledGrammar(compiler, self.constraint)
        return self._unused

    def use(self) -> CompiledGrammar:
        """Return the compiled grammar. Only cursors keep it alive from now on, so a stored result holds no process."""
        if self._compiler is None:
            raise ValueError("The grammar has not been compiled.")
        compiled = self._unused or (self._in_use and self._in_use()) or CompiledGrammar(self._compiler, self.constraint)
        self._unused, self._in_use = None, weakref.ref(compiled)
        return compiled


class GrammarCompiler:
    """Compiles grammars. It is thread-safe, and a calling thread waits without holding the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int], mask_id: int) -> None:
        self.fork_server = ForkServer(tokenizer, vocab_size, end_ids, mask_id)
        self._sizes: weakref.WeakKeyDictionary[CompiledGrammar, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Grammar:
        if not self.compile_quickly(grammar):
            self.compile_slowly(grammar)
        return grammar

    def compile_quickly(self, grammar: Grammar) -> bool:
        """Compile under the short time limit, and return whether that succeeded."""
        compiled = grammar.bind(self)
        size = compiled.start(limits.QUICK_COMPILE_S)
        if size is None or not self._keep(compiled, size, limits.ALL_MEMORY_BYTES // 2):
            compiled.stop()  # The engine recompiles a quick grammar when its request runs.
        return size is not None

    def compile_slowly(self, grammar: Grammar) -> None:
        compiled = grammar.bind(self)
        size = compiled.start(limits.COMPILE_S)
        if size is None:
            raise compiled.fail(_TOO_COSTLY)
        if not self._keep(compiled, size, limits.ALL_MEMORY_BYTES):
            compiled.stop()
            raise OverloadedError("Too many requests with complex forms are waiting. Try again soon.")

    def _keep(self, compiled: CompiledGrammar, size: int, limit: int) -> bool:
        with self._lock:
            if sum(self._sizes.values()) >= limit:
                return False
            self._sizes[compiled] = size + _PROCESS_BYTES
            return True
