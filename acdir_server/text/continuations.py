"""Splitting a context and its continuation into ids, as the official likelihood code does."""

from collections.abc import Sequence

from acdir_server.text.tokenizer import Tokenizer

TextOrIds = str | Sequence[int]


def split_ids(tokenizer: Tokenizer, context: TextOrIds, continuation: TextOrIds) -> tuple[list[int], list[int]]:
    """Encode two texts together, and split the ids at the length of the context without trailing whitespace."""
    if not (isinstance(context, str) and isinstance(continuation, str)):
        context_ids, own = (
            tokenizer.encode(each) if isinstance(each, str) else each for each in (context, continuation)
        )
        return list(context_ids), list(own)
    context_ids = tokenizer.encode(context.rstrip())
    own = tokenizer.encode(context + continuation)[len(context_ids) :]
    # If the whole continuation merges into the context's last token, encode it alone so that something is scored.
    return context_ids, own or tokenizer.encode(context[len(context.rstrip()) :] + continuation)
