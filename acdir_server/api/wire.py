"""JSON on the wire: reading a body within the limits, and writing replies and events."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from starlette.responses import Response

from acdir_server.errors import RequestError

# ASCII only: some clients split a stream into lines at U+0085 and U+2028 too. `default` encodes iterators.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list)
_ITEMS_PER_PIECE = 32
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash, or a whole surrogate pair, or (captured) half of one.
_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(content), status, headers, "application/json")


def event(content: Any) -> bytes:
    return f"data: {_ENCODER.encode(content)}\n\n".encode()


def encode_in_pieces(content: Any) -> bytes:
    """Encode large content as JSON in small pieces, since a single encoder call would hold the GIL throughout.

    An iterator is encoded as a list, so that its items need not all be in memory.
    """
    return b"".join(piece.encode() for piece in _pieces(content))


def _pieces(content: Any) -> Iterator[str]:
    if isinstance(content, dict) and any(isinstance(each, dict | list | Iterator) for each in content.values()):
        for index, (key, value) in enumerate(content.items()):
            yield f"{',' if index else '{'}{_ENCODER.encode(str(key))}:"
            yield from _pieces(value)
        yield "}"
    elif isinstance(content, list) and len(content) > _ITEMS_PER_PIECE:
        for start in range(0, len(content), _ITEMS_PER_PIECE):
            yield ("," if start else "[") + _ENCODER.encode(content[start : start + _ITEMS_PER_PIECE])[1:-1]
        yield "]"
    elif isinstance(content, Iterator):
        yield "["
        for index, item in enumerate(content):
            yield "," if index else ""
            yield from _pieces(item)
        yield "]"
    else:
        yield _ENCODER.encode(content)


def parse_object(body: bytes | bytearray, max_depth: int, max_entries: int) -> dict[str, Any]:
    """Return a JSON object, whatever the content type says. Lone surrogates become U+FFFD."""
    try:
        text = body.decode(json.detect_encoding(body))
        _count_before_parsing(text, max_entries)
        if _SURROGATE.search(text):
            text = _ESCAPE.sub(lambda found: r"\ufffd" if found[1] else found[0], text)
        content = json.loads(text, parse_constant=_refuse_constant)
    except RequestError:
        raise
    except RecursionError:
        raise too_deep(max_depth) from None
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0]
        raise RequestError(f"The body is not valid JSON in UTF-8: {cause}.", code="invalid_json") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    return content


def _count_before_parsing(text: str, limit: int) -> None:
    """Refuse too many strings, lists and objects. The parser would hold the GIL while it builds them."""
    if sum(map(text.count, '[{"')) > limit:
        bare, strings = _STRING.subn("", text, 2 * limit + 1)
        if strings > 2 * limit or bare.count("[") + bare.count("{") > limit:  # An entry has a key and a value.
            raise too_many_entries(limit)


def too_many_entries(limit: int) -> RequestError:
    return RequestError(
        f"The body's lists and objects may have at most {limit} entries in all, besides token ids. Send fewer.",
        code="limit_exceeded",
    )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")


def too_deep(limit: int) -> RequestError:
    return RequestError(f"The body nests deeper than {limit} levels (--max_json_depth).", code="limit_exceeded")
