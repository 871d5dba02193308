"""Expands the templates of grammar.txt and words.txt, whose notation is described at the top of grammar.txt."""

import functools
import random
import re
from importlib import resources

# A template is a list of (kind, value): literal text, a slot, a verb, or a choice between templates.
Template = list[tuple[str, "str | list[Template]"]]

_TOKEN = re.compile(r"<[a-z_]+>|[~^%][a-z]+|[{|}]|[^<~^%{|}]+")
_ONSETS = [*"bcdfghjklmnpqrstvwxyz", "", "", "br", "ch", "cl", "dr", "fl", "gr", "pl", "sh", "sp", "st", "th", "tr"]
_VOWELS = [*"aeiouaeiouy", "ai", "ea", "ee", "ia", "oo", "ou"]
_CODAS = [*"bdgklmnprstx", *[""] * 12, "ck", "ll", "nd", "ng", "nt", "rt"]


def _parse(tokens: list[str]) -> list[Template]:
    """Consume reversed tokens up to the closing brace, and return the alternatives found."""
    options: list[Template] = [[]]
    while tokens and (token := tokens.pop()) != "}":
        if token == "|":
            options.append([])
        elif token == "{":
            options[-1].append(("choice", _parse(tokens)))
        elif token[0] in "<~^%":
            options[-1].append((token[0], token[1:].rstrip(">")))
        else:
            options[-1].append(("text", token))
    return options


@functools.cache
def rules() -> dict[str, list[Template]]:
    table: dict[str, list[Template]] = {}
    for name in ("grammar.txt", "words.txt"):
        for line in resources.files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines():
            if line.startswith("["):
                current = table.setdefault(line.strip("[]"), [])
            elif line and not line.startswith("#"):
                for part in line.split(", ") if name == "words.txt" else [line]:
                    current.extend(_parse(_TOKEN.findall(part)[::-1]))
    return table


@functools.cache
def _verb_forms(verb: str) -> tuple[str, str, str]:
    """Return a verb's third person, past and participle."""
    stem = verb[:-1] + "i" if re.search("[^aeiou]y$", verb) else verb
    third = "has" if verb == "have" else stem + ("es" if re.search("(i|o|s|x|ch|sh)$", stem) else "s")
    for ((_, entry),) in rules()["irregular_verb"]:
        base, *forms = str(entry).split()
        if base == verb:
            return third, forms[0], forms[-1]
    past = stem.removesuffix("e") + "ed"
    return third, past, past


def invented_word(generator: random.Random) -> str:
    choice = generator.choice
    return "".join(choice(_ONSETS) + choice(_VOWELS) + choice(_CODAS) for _ in range(choice((1, 2, 2))))


class Narrator:
    """Tells one story: it keeps the tense and the slots (who, what, where) that the story has fixed."""

    def __init__(self, generator: random.Random) -> None:
        self.generator = generator
        self.past = generator.random() < 0.45
        self.third_person = True
        self.slots: dict[str, str] = {}

    def say(self, rule: str) -> str:
        if rule in self.slots:
            return self.slots[rule]
        if rule == "invented":
            return invented_word(self.generator)
        if rule == "invented_name":
            return invented_word(self.generator).capitalize()
        return self._expand(rules()[rule])

    def _expand(self, options: list[Template]) -> str:
        text = ""
        for kind, value in options[int(self.generator.random() * len(options))]:
            if isinstance(value, list):
                text += self._expand(value)
            elif kind == "text":
                text += value
            elif kind == "<":
                text += self.say(value)
            else:
                text += self.conjugate(value, kind)
        return text

    def conjugate(self, verb: str, kind: str) -> str:
        singular = kind == "~" and self.third_person
        if verb == "be":
            return (("are", "is"), ("were", "was"))[self.past][singular]
        third, past, participle = _verb_forms(verb)
        if kind == "%":
            return participle
        return past if self.past else third if singular else verb
