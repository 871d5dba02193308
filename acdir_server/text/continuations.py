"""Splitting a context and its continuation into ids, as the official likelihood code does."""

from collections.abc import Sequence

from acdir_server.text.tokenizer import Tokenizer

TextOrIds = str | Sequence[int]


def split_ids(tokenizer: Tokenizer, context: TextOrIds, continuation: TextOrIds) -> tuple[list[int], list[int]]:
    """Two texts are encoded together, and cut after as many ids as the context has without its trailing whitespace."""
    if not (isinstance(context, str) and isinstance(continuation, str)):
        context_ids, own = (
            tokenizer.encode(each) if isinstance(each, str) else each for each in (context, continuation)
        )
        return list(context_ids), list(own)
    context_ids = tokenizer.encode(context.rstrip())
    own = tokenizer.encode(context + continuation)[len(context_ids) :]
    # Where the whole continuation merges into the context's last token, that cut would score nothing.
    return context_ids, own or tokenizer.encode(context[len(context.rstrip()) :] + continuation)
