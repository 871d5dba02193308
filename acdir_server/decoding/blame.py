"""Tags an exception with the rule or policy that raised it, so that the request's error can name the source."""

from collections.abc import Iterator
from contextlib import contextmanager

_ATTRIBUTE = "acdir_blamed"


@contextmanager
def blamed_on(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        setattr(error, _ATTRIBUTE, f"{kind} {name}")
        raise


def blamed(error: BaseException) -> str | None:
    return getattr(error, _ATTRIBUTE, None)
