"""The arithmetic of a story. Its wording is in grammar.txt, under rules named SCENE_EVENT."""

import random
import re

from .grammar import Narrator, rules

MAX_OPERATIONS = 6
MAX_TOTAL = 999
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
_NUMBER_WORDS += ["twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"]
_TENS_WORDS = {30: "thirty", 40: "forty", 50: "fifty", 60: "sixty"}
_SCENES = {"owner": 34, "money": 14, "stock": 15, "crowd": 12, "tally": 7, "task": 5, "compare": 6, "bill": 6}
_SCENES |= {"sum": 3, "age": 2, "measure": 3, "rate": 8}
_COMPARISONS = ("compare", "age")  # Each clause brings in someone new, measured against the one before.
# Name -> (weight, equations). A scene uses the events for which the grammar has a rule.
_OPENINGS = {"start": (10, 0), "product": (3, 1), "product_each_first": (1, 1), "both": (1.5, 1)}
_OPENINGS |= {"share_out": (0.3, 1), "short": (2, 1)}
_EVENTS = {
    "add": (10, 1),
    "subtract": (12, 1),
    "multiply": (1, 1),
    "double": (0.8, 1),
    "triple": (0.3, 1),
    "halve": (2, 1),
    "divide": (2, 1),
    "add_groups": (2, 2),
    "subtract_groups": (2, 2),
    "add_two": (1, 2),
    "subtract_two": (1.5, 2),
    "add_three": (0.6, 3),
    "subtract_three": (1, 3),
}
_ENDINGS = {"share": (3, 1), "pack": (2, 1), "sell": (1.5, 1), "goal": (1, 1), "excess": (0.7, 1)}
_SIGN_NAMES = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}


class _UnsuitableEvent(Exception):
    """The event drawn does not suit the running total."""


class _Story:
    def __init__(self, generator: random.Random) -> None:
        self.generator = generator
        self.narrator = Narrator(generator)
        self.scene = generator.choices(list(_SCENES), list(_SCENES.values()))[0]
        self.largest = generator.choice((10, 20, 30, 50, 50, 99, 99, 300))
        self.spelled_share = generator.choice((0, 0, 0, 0, 0, 0.3, 0.9))
        self.total = 0
        self.equations: list[tuple[int, str, int, int]] = []
        self.clauses: list[str] = []
        self._cast()

    def _cast(self) -> None:
        say, slots = self.narrator.say, self.narrator.slots
        has_owner = self.scene not in ("stock", "crowd", "measure", *_COMPARISONS)
        name, *pronouns = say("hero" if has_owner else "person").split("/")
        slots |= dict(zip(("name", "he", "him", "his"), (name, *pronouns), strict=True))
        slots["same"] = "the" + name[name.index(" ") :] if name.startswith(("a ", "an ")) else name
        self.narrator.third_person = name not in ("I", "we", "you") and " and " not in name
        if self.narrator.third_person and pronouns[0] == "they":
            slots["he"] = slots["same"]
        slots["things"] = say(f"{self.scene}_things")
        slots["place"] = say("venue" if self.scene == "crowd" else "store")
        slots["group"] = say("container")
        slots["groups"] = slots["group"] + ("es" if slots["group"].endswith(("x", "ch", "sh")) else "s")
        slots["rival"] = say("first_name")
        slots["period"] = say("time_unit")
        slots["currency"] = say("currency_form")
        if self.scene in ("tally", "task"):
            verb, slots["things"] = say("activity").split(" ", 1)
            slots["does"], slots["do_it"] = self.narrator.conjugate(verb, "~"), verb

    def _amount(self, limit: int = MAX_TOTAL) -> int:
        if limit < 1:
            raise _UnsuitableEvent
        amount = self.generator.randint(1, min(limit, self.largest))
        if amount > 20 and self.generator.random() < (0.7 if amount > 99 else 0.15):
            amount -= amount % self.generator.choice((5, 10))
        return amount

    def _factor(self) -> int:
        return self.generator.choice((2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 6, 7, 8, 9, 10, 12))

    def _divisor(self) -> int:
        divisors = [k for k in (2, 3, 4, 5, 6, 7, 8, 9, 10, 12) if self.total % k == 0 and 2 <= self.total // k <= 99]
        if not divisors:
            raise _UnsuitableEvent
        return self.generator.choice(divisors)

    def _work(self, left: int, sign: str, right: int) -> int:
        result = {"+": left + right, "-": left - right, "*": left * right, "/": left // right}[sign]
        too_wide = (sign == "*" and max(left, right) > 99) or (sign == "/" and (left % right or result > 99))
        if too_wide or not 1 <= result <= MAX_TOTAL:
            raise _UnsuitableEvent
        self.equations.append((left, sign, right, result))
        return result

    def _calculate(self, event: str) -> tuple[int, int, int, int]:
        """Record an event's equations. Return the new total, and the numbers for the slots <a>, <b> and <c>."""
        total, work = self.total, self._work
        sign = "+" if event.startswith("add") else "-"
        room = MAX_TOTAL if sign == "+" else total - 1
        a = b = c = 0
        if event == "start":
            total = a = self._amount() + self.generator.choice((1, self._amount()))
        elif event in ("product", "product_each_first"):
            a, b = self._factor(), 1 + self._amount(self.generator.choice((11, 24, 59)))
            a, b = (a, b) if event == "product" else (b, a)
            total = work(a, "*", b)
        elif event == "both":
            a, b = self._amount() + 1, self._amount() + 1
            total = work(a, "+", b)
        elif event in ("add", "subtract"):
            total = work(total, sign, a := self._amount(room))
        elif event in ("add_two", "subtract_two"):
            a, b = self._amount(room), self._amount(room)
            total = work(work(total, sign, a), sign, b)
        elif event in ("add_three", "subtract_three"):
            a, b, c = (self._amount(room) for _ in range(3))
            total = work(work(work(total, sign, a), sign, b), sign, c)
        elif event == "share_out":
            a = self._factor()
            total = work(b := a * (1 + self._amount(29)), "/", a)
        elif event == "short":
            b = self._amount()
            total = work(a := b + self._amount(), "-", b)
        elif event in ("add_groups", "subtract_groups"):
            a = self._factor()
            b = 1 + self._amount(min(room // a - 1, 19))
            total = work(total, sign, work(a, "*", b))
        elif event in ("multiply", "sell", "double", "triple"):
            total = work(total, "*", a := {"double": 2, "triple": 3}.get(event) or self._factor())
        elif event in ("divide", "share", "pack", "halve"):
            total = work(total, "/", a := 2 if event == "halve" else self._divisor())
        elif event == "goal":
            total = work(a := total + self._amount(MAX_TOTAL - total), "-", total)
        else:
            total = work(total, "-", a := self._amount(room))
        return total, a, b, c

    def _spell(self, number: int) -> str:
        if self.generator.random() >= self.spelled_share:
            return str(number)
        return _NUMBER_WORDS[number] if number <= 20 else _TENS_WORDS.get(number, str(number))

    def draw(self, events: dict[str, tuple[float, int]], operations: int) -> str | None:
        """Add one of `events`, keeping within `operations` equations. Return its name, or None if none suits."""
        done = len(self.equations)
        names = [e for e, (_, cost) in events.items() if done + cost <= operations and f"{self.scene}_{e}" in rules()]
        for event in self.generator.choices(names, [events[name][0] for name in names], k=4) if names else ():
            try:
                self.total, *numbers = self._calculate(event)
            except _UnsuitableEvent:
                del self.equations[done:]
                continue
            slots, say = self.narrator.slots, self.narrator.say
            for slot, number in zip("abc", numbers, strict=True):
                slots[slot], slots[f"price_{slot}"] = self._spell(number), self._price(number)
            if self.scene in _COMPARISONS:
                slots["before"] = slots.get("latest", "")
                while (name := say(f"{self.scene}_someone")) in " ".join(self.clauses):
                    pass
                slots["latest"] = name
            self.clauses.append(say(f"{self.scene}_{event}"))
            return event
        return None

    def add_up_both(self) -> str | None:
        """End a comparison of two people with their combined total."""
        if self.equations[0][0] + self.total > MAX_TOTAL:
            return None
        self.total = self._work(self.equations[0][0], "+", self.total)
        return "together"

    def _price(self, number: int) -> str:
        currency = self.narrator.slots["currency"]
        return f"{currency}{number}" if len(currency) == 1 else f"{self._spell(number)} {currency}"

    def question(self, ending: str | None) -> str:
        """Join the clauses into sentences. A clause that starts with @ has the hero as its subject."""
        say, chance = self.narrator.say, self.generator.random
        if self.scene == "rate":
            return _tidy(f"{self.clauses[0].replace('@', say('name'))}?")
        text = say("scene_setter") + " " if chance() < 0.07 else ""
        subject, joined, hero_leads = "name", 0, False
        for index, clause in enumerate(self.clauses):
            by_hero = clause.startswith("@")
            if index and joined < 2 and "." not in clause and chance() < 0.3:
                text += say("and" if self.scene in _COMPARISONS else "and_then")
                clause = clause[2:] if by_hero and hero_leads and chance() < 0.8 else clause
                joined += 1
            else:
                opener = say("later" if index else "at_first") if chance() < (0.4 if index else 0.12) else ""
                text += f". {say('remark')}" if index and chance() < 0.03 else ""
                text += ". " * bool(index) + (opener if self.scene not in ("sum", "tally", *_COMPARISONS) else "")
                joined = 0
            if "@" in clause:
                clause = clause.replace("@", say(subject), 1).replace("@", say("he"))
                subject = "he" if chance() < 0.75 else "same"
            text, hero_leads = text + clause, by_hero
        ask = say(f"{self.scene}_{ending}_question" if ending else f"{self.scene}_question")
        if len(self.clauses) > 1 and not joined and chance() < 0.12 and ask.endswith("?") and "." not in clause:
            start = len(text) - len(clause)
            if text[:start].endswith(". "):
                return _tidy(f"{text[:start]}if {clause}, {ask}")
        return _tidy(f"{text}. {ask}")

    def direct_question(self) -> str:
        """Return a question that asks for the story's only equation, without the story."""
        left, sign, right, _ = self.equations[0]
        slots, say = self.narrator.slots, self.narrator.say
        slots["a"], slots["b"] = self._spell(left), self._spell(right)
        slots["expression"] = say(f"direct_{_SIGN_NAMES[sign]}")
        return _capitalize(say("direct"))

    def solution(self) -> str:
        steps = []
        for left, sign, right, result in self.equations:
            self.narrator.slots["equation"] = f"{left} {sign} {right} = {result}"
            steps.append(self.narrator.say(f"step_{_SIGN_NAMES[sign]}"))
        return " ".join([*steps, f"The answer is {self.total}."])


def _capitalize(text: str) -> str:
    return re.sub(r"(?:^|(?<=[.?!] ))[a-z]", lambda match: match[0].upper(), text)


def _tidy(text: str) -> str:
    text = re.sub(r"\b([Aa]) (?=[aeio]|hour)", r"\1n ", " ".join(text.split()))
    text = re.sub(r" (?=[.,;?])", "", text).replace("I are ", "I am ").replace("I were ", "I was ")
    return _capitalize(re.sub(r"(?<![$£€])\b((?:1|one) (?:more |new |extra )?[a-z]+[^sia\W])s\b", r"\1", text))


def tell_story(generator: random.Random, operations: int) -> tuple[str, str, str]:
    """Return a (question, solution, answer) whose solution has exactly `operations` equations."""
    while True:
        story = _Story(generator)
        closes = generator.random() < (0.6 if story.scene in ("compare", "measure") else 0.25)
        if not story.draw(_OPENINGS, operations):
            continue
        while len(story.equations) < operations - closes and story.draw(_EVENTS, operations - closes):
            pass
        ending = story.draw(_ENDINGS, operations) if closes else None
        if story.scene == "compare" and len(story.equations) == 1 == operations - 1:
            ending = story.add_up_both()
        if story.scene == "age" and any(max(each[0], each[3]) > 99 for each in story.equations):
            continue
        if len(story.equations) == operations:
            direct = operations == 1 and generator.random() < 0.2
            return story.direct_question() if direct else story.question(ending), story.solution(), str(story.total)
