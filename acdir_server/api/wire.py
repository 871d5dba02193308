"""JSON on the wire: reading a body within the limits, and writing replies and events."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response

from acdir_server.errors import RequestError

# ASCII only: some clients split a stream into lines at U+0085 and U+2028 too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_ITEMS_PER_PIECE = 32
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash, or a whole surrogate pair, or (captured) half of one.
_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(content), status, headers, "application/json")


def event(content: Any) -> bytes:
    return f"data: {_ENCODER.encode(content)}\n\n".encode()


def encode_in_pieces(content: Any) -> bytes:
    """Large content as JSON, for a thread: one call of the encoder would hold the GIL until all of it is done.

    An iterator is encoded as a list, so that its items need not exist at the same time.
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


async def read_body(request: Request, limit: int) -> bytes | None:
    """The body, or None as soon as it is known to be longer than `limit`."""
    if float(request.headers.get("content-length", 0)) > limit:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    """A JSON object, whatever the content type says, without its null fields. Lone surrogates become U+FFFD."""
    try:
        text = body.decode(json.detect_encoding(body))
        if _SURROGATE.search(text):
            text = _ESCAPE.sub(lambda found: r"\ufffd" if found[1] else found[0], text)
        content = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0]
        raise RequestError(f"The body is not valid JSON in UTF-8: {cause}.", code="invalid_json") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    if body.count(b"[") + body.count(b"{") > max_depth and _deeper_than(content, max_depth):
        raise _too_deep(max_depth)
    return {key: value for key, value in content.items() if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")


def _too_deep(limit: int) -> RequestError:
    return RequestError(f"The body nests deeper than {limit} levels (--max_json_depth).", code="limit_exceeded")


def _deeper_than(content: Any, limit: int) -> bool:
    level = [content]
    for _ in range(limit):
        children = (each for parent in level for each in (parent.values() if isinstance(parent, dict) else parent))
        level = [each for each in children if isinstance(each, dict | list)]
    return bool(level)
