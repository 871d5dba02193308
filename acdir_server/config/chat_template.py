"""Reading the file of `--chat_template`."""

from pathlib import Path

import jinja2

from acdir_server.errors import UsageError
from acdir_server.text.template import ChatTemplate


def read_chat_template(path: str) -> str:
    """Return the template's source, without a BOM and with Unix line ends."""
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
        ChatTemplate(source, {})
    except OSError as error:
        problem = f"cannot be read ({error.strerror}). Give the path of a Jinja file, not the template's text"
    except ValueError:
        problem = "is not text in UTF-8. Save it as that"
    except jinja2.TemplateSyntaxError as error:
        problem = f"is not valid Jinja. Correct line {error.lineno}: {str(error.message).rstrip('.')}"
    else:
        if "messages" in source and ("{{" in source or "{%" in source):
            return source
        problem = "never uses `messages`, so every chat would get the same prompt. Give a Jinja chat template"
    raise UsageError(f"--chat_template {path[:200]!r} {problem}.")
