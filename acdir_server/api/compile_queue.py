"""Thread pools that wait for grammars to compile. Requests without structured output never use them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from acdir_server.errors import OverloadedError
from acdir_server.text.grammar.compiler import Grammar, GrammarCompiler


class CompileQueue:
    """Gives each grammar a short time limit first. A grammar that exceeds it restarts in a separate, slow queue."""

    def __init__(self, compiler: GrammarCompiler, max_waiting: int) -> None:
        self._compiler = compiler
        self._quick = ThreadPoolExecutor(4, "acdir-grammar")
        self._slow = ThreadPoolExecutor(2, "acdir-grammar-slow")
        self._waiting, self._max_waiting = 0, max_waiting

    async def compile(self, grammar: Grammar, sequences: int) -> None:
        """Compile the grammar. Cancelling the task kills the compiling process."""
        if self._waiting + sequences > self._max_waiting:
            raise OverloadedError(
                f"{self._waiting} sequences wait for their forms to compile, and at most {self._max_waiting} may "
                "(--max_waiting_sequences). Try again soon."
            )
        loop, compiled = asyncio.get_running_loop(), grammar.bind(self._compiler)
        self._waiting += sequences
        try:
            if not await loop.run_in_executor(self._quick, self._compiler.compile_quickly, grammar):
                await loop.run_in_executor(self._slow, self._compiler.compile_slowly, grammar)
        except asyncio.CancelledError:
            compiled.cancel()
            raise
        finally:
            self._waiting -= sequences
