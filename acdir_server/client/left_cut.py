"""Cutting a likelihood's context on the left until it fits the model, as lm-eval and Dream's authors do."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from acdir_server.client.responses import RefusalError
from acdir_server.errors import RequestError

T = TypeVar("T")
Text = str | list[int]
Pair = tuple[Text, Text]  # A context and its continuation.
Tokenize = Callable[[str], Awaitable[list[int]]]

MAX_FRAME_TOKENS = 4  # The most tokens added around a text, such as Dream's eos or BERT's [CLS] and [SEP].


def as_items(pairs: Sequence[Pair]) -> list[dict[str, Text]]:
    """Return the `items` of a request to `/v1/loglikelihood`."""
    return [{"context": context, "continuation": continuation} for context, continuation in pairs]


def exceeds_context(error: Exception) -> bool:
    """Return whether a server or an engine refused a request as too long for the model."""
    if isinstance(error, RefusalError):
        return error.exceeds_context
    return isinstance(error, RequestError) and error.code == "context_length_exceeded"


async def score_with_left_cut(
    pairs: Sequence[Pair], context_length: int, tokenize: Tokenize, score: Callable[[Sequence[Pair]], Awaitable[T]]
) -> tuple[T, int]:
    """Return what `score` gives, and the number of contexts that were cut. A continuation is never cut.

    Only the model knows how many tokens it adds around a pair, so each retry cuts one more token.
    """
    try:
        return await score(pairs), 0
    except (RefusalError, RequestError) as error:
        if not exceeds_context(error):
            raise
        refusal = error
    whole = [await _split_ids(pair, tokenize) for pair in pairs]
    for room in range(context_length, context_length - MAX_FRAME_TOKENS - 1, -1):
        if any(len(continuation) >= room for _, continuation in whole):
            break
        try:
            scored = await score([(context[len(own) - room :], own) for context, own in whole])
            return scored, sum(len(context) + len(own) > room for context, own in whole)
        except (RefusalError, RequestError) as error:
            if not exceeds_context(error):
                raise
    raise refusal


async def _split_ids(pair: Pair, tokenize: Tokenize) -> tuple[list[int], list[int]]:
    """Split as `text.continuations.split_ids` does in the server, so that the same ids are scored."""
    context, continuation = pair
    if not (isinstance(context, str) and isinstance(continuation, str)):
        context_ids, own = [await tokenize(each) if isinstance(each, str) else each for each in pair]
        return context_ids, own
    stem = context.rstrip()
    context_ids = await tokenize(stem)
    own = (await tokenize(context + continuation))[len(context_ids) :]
    return context_ids, own or await tokenize(context[len(stem) :] + continuation)
