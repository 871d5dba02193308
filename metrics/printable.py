"""Users' text for a terminal. The harnesses' environments import this, so it uses only the standard library."""


def printable(text: str) -> str:
    """Return the text on one line, without characters that steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
