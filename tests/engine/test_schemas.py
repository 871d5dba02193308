"""The schemas that pydantic, Zod 4 and the OpenAI SDK write. A finished reply is valid by the original."""

import datetime
import enum
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, IPvAnyAddress, SecretStr, StringConstraints, TypeAdapter

from acdir_server.errors import GenerationError, RequestError
from acdir_server.settings.constraints import StructuredOutputs
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.grammar.cursor import GrammarCursor

BIG = 2**53 + 1
STRING, BOOLEAN, INTEGER = ({"type": name} for name in ("string", "boolean", "integer"))
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Cat(Closed):
    kind: Literal["cat"] = "cat"
    colour: Literal[Colour.RED] = Colour.RED


class BlueCat(Closed):
    kind: Literal["cat"] = "cat"
    colour: Literal[Colour.BLUE] = Colour.BLUE


class Box(Closed):
    kind: Literal["box", "bag"] = "box"
    inside: "Thing | None" = None


Thing = Annotated[Annotated[Cat | BlueCat, Field(discriminator="colour")] | Box, Field(discriminator="kind")]
Box.model_rebuild()


def of(annotation):
    return TypeAdapter(annotation).json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": BOOLEAN}


def admits(engine, schema, *values):
    """For each value, whether the schema's grammar takes its JSON."""
    grammar = engine.config.grammars.compile(Grammar(StructuredOutputs(json=schema)))
    ends = engine.config.special.ends
    cursor = GrammarCursor(grammar, ends)
    texts = [[*engine.config.tokenizer.encode(json.dumps(each)), ends[0]] for each in values]
    return [cursor.take(0, each) == len(each) for each in texts]


ID = str(uuid.UUID(int=7, version=4))
CASES = {
    "tags": (of(Thing), {"kind": "bag", "inside": {"kind": "cat", "colour": "blue"}}, {"inside": None}),
    "types": ({"oneOf": [{"$ref": "#/$defs/a"}, STRING], "$defs": {"a": INTEGER}}, 1, None),
    "record": (record(STRING), {"any": True}, {"any": 1}),
    "enum keys": (of(dict[Colour, bool]), {"blue": True}, {"green": True}),
    "required keys": (record(STRING | {"enum": ["a", "b"]}) | {"required": ["a"]}, {"a": True}, {"b": True}),
    "literal keys": (record({"anyOf": [{"const": "a"}, {"const": "b"}]}), {"b": True}, {"c": True}),
    "two patterns": (STRING | {"format": "ends_with", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, "ab", "a"),
    "short keys": (of(dict[Annotated[str, StringConstraints(max_length=2)], bool]), {"ab": True}, {"abc": True}),
    "patterned keys": (record(STRING | {"pattern": "^a+$"}), {"aa": True}, {"b": True}),
    "uuid keys": (of(dict[uuid.UUID, bool]), {ID: True}, {"b": True}),
    "date keys": (of(dict[datetime.date, bool]), {"2031-01-31": True}, {"2031-02-30": True}),
    "uuid4": (of(UUID4), ID, str(uuid.UUID(int=7, version=1))),
    "decimal": ({"anyOf": [{"type": "number"}, STRING | {"pattern": DECIMAL}]}, 1.5, "-"),
    "free formats": (of(tuple[pathlib.Path, SecretStr, bytes]), ["a", "b", "c"], ["a", "b", 1]),
    "address": (of(IPvAnyAddress), "10.0.0.1", "a"),
    "zod email": (STRING | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
    "zod format": (STRING | {"format": "starts_with", "pattern": "^ab.*"}, "abc", "b"),
    "zod never": ({"type": "object", "properties": {"a": {"not": {}}}}, {}, {"a": 1}),
    "zod int": (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
    "zod float": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 0.5, "a"),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 9 * 10**18 + 1, 2**63),
    "above 2^53": (INTEGER | {"exclusiveMinimum": 2**53}, 2**60, 2**53),
    "below 2^60": (INTEGER | {"exclusiveMaximum": 2**60}, BIG, 2**60),
    "below -2^53": (INTEGER | {"maximum": -BIG}, -(2**60), -(2**53)),
    "big const": ({"const": BIG}, BIG, BIG - 1),
    "big enum": ({"type": "integer", "enum": [BIG, "a"]}, BIG, "a"),
    "big range": (INTEGER | {"minimum": BIG, "maximum": BIG}, BIG, BIG - 1),
    "long float": ({"const": 123456789.12345679}, 123456789.12345679, 123456789.1234568),
    "keyword as a name": (
        {"properties": {"not": {}, "format": {"const": {"not": {}}}}},
        {"format": {"not": {}}},
        {"format": {}},
    ),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), CASES.values(), ids=CASES)
def test_a_schema_admits_its_values_and_no_others(engine, schema, right, wrong):
    assert admits(engine, schema, right, wrong) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("schema", [each[0] for each in CASES.values()], ids=CASES)
def test_sampled_replies_are_valid(engine, schema):
    closers = {engine.config.tokenizer.encode(each)[0]: 3 for each in '"}]@.'}
    if schema is CASES["two patterns"][0]:  # Only `b"` ends it, which a random model seldom writes.
        closers |= {engine.config.tokenizer.encode(each)[0]: 12 for each in 'b"'}
    results = engine.generate_many(
        ["a"], guided_json=schema, n=8, temperature=2, seed=0, gen_length=96, logit_bias=closers
    )
    finished = [json.loads(each.text) for each in results if each.finish_reason == "stop"]
    assert finished and all(map(jsonschema.Draft202012Validator(schema).is_valid, finished))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"json": {"$ref": "#"}}, "no text has this form"),
        ({"regex": r"a[^\s\S]"}, "no text has this form"),
        ({"json": STRING | {"minLength": 3, "maxLength": 2}}, "no text has this form"),
        ({"json": {"oneOf": [INTEGER, {"type": "number"}]}}, "several branches of a oneOf"),
        ({"json": {"oneOf": [{"properties": {"a": {"const": each}}} for each in "ab"]}}, "several branches"),
        ({"json": of(set[int])}, 'cannot be enforced: "uniqueItems"'),
        ({"json": STRING | {"format": "jwt"}}, "format jwt cannot be enforced"),
        ({"json": record({"not": {"const": "a"}})}, "propertyNames"),
        ({"json": {"properties": {"id": {"enum": [1, BIG]}}}}, f"{BIG} has too many digits"),
        ({"json": INTEGER | {"minimum": BIG, "maximum": BIG + 2}}, "too many digits"),
        ({"json": {"$ref": "other.json"}}, "nothing is fetched"),
    ],
)
def test_a_refusal_speaks_of_the_form_and_not_of_llguidance(engine, form, reason):
    with pytest.raises(RequestError, match=reason) as raised:
        engine.generate("a", structured_outputs=form)
    assert not re.search("coerce|lenient|[Ee]nable|NoExtension|Unimplemented", str(raised.value))


def test_a_reply_that_only_the_grammar_takes_for_valid_is_an_error(engine):
    """Its one key comes twice, so it has one property."""
    schema = {"type": "object", "patternProperties": {"^a$": {"const": 1}}, "additionalProperties": False}
    with pytest.raises(GenerationError, match="minProperties"):
        engine.generate("a", guided_json=schema | {"minProperties": 2, "maxProperties": 2}, gen_length=32)
