"""Finding thoughts in a reply's content, for formats in which they need not come first."""

from collections.abc import Iterator

from acdir_server.text.detokenizer import first_overlap
from acdir_server.text.reasoning import ThoughtFormat


class LaterThoughts:
    """Splits text into thoughts and the rest. A marker that opens or closes no thought is dropped."""

    def __init__(self, thoughts: ThoughtFormat) -> None:
        self._thoughts = thoughts
        self._held = ""
        self._in_thought = False

    def feed(self, text: str, is_last: bool) -> Iterator[tuple[bool, str]]:
        """Yield the pieces that are now certain, each with whether it is thought. Some are empty."""
        opener, closer, label = self._thoughts.opener, self._thoughts.closer, self._thoughts.label.strip()
        self._held += text
        while found := [(self._held.find(marker), marker) for marker in (opener, closer) if marker in self._held]:
            start, marker = min(found)
            rest = self._held[start + len(marker) :]
            yield self._release(start)
            if marker == opener and label.startswith(rest):  # The next text shows whether a thought begins.
                break
            has_label = marker == opener and rest.startswith(label)
            self._in_thought = has_label or (self._in_thought and marker == opener)
            self._held = rest.removeprefix(label) if has_label else rest
        else:
            held_from = min(first_overlap(self._held, marker) for marker in (opener, closer))
            yield self._release(len(self._held) if is_last else held_from)
        if is_last:
            self._held, self._in_thought = "", False

    def _release(self, length: int) -> tuple[bool, str]:
        """A thought's trailing whitespace is held back, and so is lost at its end."""
        text = self._held[:length].rstrip() if self._in_thought else self._held[:length]
        self._held = self._held[len(text) :]
        return self._in_thought, text
