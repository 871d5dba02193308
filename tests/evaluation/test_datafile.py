import csv
import gzip
import io
import json

import pytest
from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.records import DataError
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.evaluation.harness import parquet

CLEAN = [("Zoë has 12, and gets 58. Total?", "70"), ('Say "1234.5".', "1234.5")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Zoë has 12, and gets 58. Total?",70\n"Say ""1234.5"".",1234.5\n'
SEMICOLONS = 'Question;Answer\nZoë has 12, and gets 58. Total?;70,0\n"Say ""1234.5"".";1.234,50\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read_content(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(item.question, *item.references) for item in read_items(folder / name, **options)]

    return read_content


SAVED = {
    "plain.jsonl": LINES,
    "notepad.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "floats.jsonl": LINES.replace('"70"', "70.0").replace('"1234.5"', "1234.50"),
    "decomposed.jsonl": LINES.replace("ë", "e\u0308"),
    "names.jsonl": LINES.replace("question", "Problem").replace("answer", "Ground Truth"),
    "worked.jsonl": LINES.replace('"70"', r'"12 + 58\n#### 70"').replace('"1234.5"', r'"So $\\boxed{1,234.5}$."'),
    "lines.json": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "plain.csv": CSV,
    "excel.csv": ("\ufeff" + CSV + ",\n,\n").replace("\n", "\r\n"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "mac.csv": CSV.replace("\n", "\r"),
    "header.csv": CSV.replace("question,answer", " QUESTION , Answer ,"),
    "titled.csv": "My test set\n\n" + CSV,
    "joined.csv": CSV.replace("70\n", "70\n\nquestion,answer\n"),
    "formatted.csv": CSV.replace(",70", ",7.0E+01").replace(",1234.5", ',"$1,234.50"'),
    "semicolons.csv": SEMICOLONS,
    "hinted.csv": "sep=;\n" + SEMICOLONS,
    "tabs.txt": 'question\tanswer\nZoë has 12, and gets 58. Total?\t70.0\nSay "1234.5".\t1234.5'.encode("utf-16"),
    "table.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, name):
    assert read(name, SAVED[name]) == CLEAN


BAD = {
    "cut.jsonl": (LINES + '\n{"question": "Half', "line 4: this is not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=2)[:-2], "never closed"),
    "blank.jsonl": (LINES + '{"question": "Why?", "answer": null}', "line 3: the answer is empty"),
    "nan.jsonl": ('{"question": "Why?", "answer": NaN}', "line 1: the answer is empty"),
    "unnamed.jsonl": (LINES + '{"question": "Why?", "result": 1}', "line 3: no field holds the answer"),
    "twice.jsonl": ('{"question": "Why?", "answer": 1, "Answer": 2}', "line 1: the field 'answer' is there twice"),
    "nested.jsonl": ('{"question": "Why?", "answer": {"x": 1, "y": 2}}', "line 1: .*--answer_field answer.x"),
    "numbers.json": ("[1, 2]", "line 1: a record must be an object"),
    "comma.csv": (CSV + "One, two?,3\n", "line 4: the row has 3 cells"),
    "quote.csv": (CSV + '\n"Never closed,3\n', "line 5: a quotation mark"),
    "long.csv": ('question,answer\n"Two\nlines",1\nWhy?,\n', "line 4: the answer is empty"),
    "date.csv": (CSV + "Half?,2-Jan\n", "line 4: the answer '2-Jan' .* date"),
    "ambiguous.csv": ("question;answer\nHow many?;1.234\n", "line 2: .*--decimal"),
    "headless.csv": ("Why?,1\n", "line 1: .* header"),
    "empty.csv": ("", "holds no records"),
    "book.xlsx": (b"PK\x03\x04", "Save the sheet as CSV"),
    "cut.parquet": (parquet(ROWS)[:-9], "no whole Parquet file"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, name):
    content, message = BAD[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Café à 2 £", "cp1252"), ("Łódź", "cp1250"), ("Сколько", "cp1251"), ("Да", "koi8-r"), ("北京", "gbk")],
)
def test_a_code_page_is_never_guessed(read, text, encoding):
    content = f"question,answer\n{text}?,{text}\n"
    with pytest.raises(DataError, match=r"line 2: the text is not UTF-8.*--encoding"):
        read("a.csv", content.encode(encoding))
    assert read("a.csv", content.encode(encoding), encoding=encoding) == [(f"{text}?", text)]
    for unicode in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        assert read("a.csv", content.encode(unicode)) == [(f"{text}?", text)]


@pytest.mark.parametrize(
    ("content", "encoding", "told"),
    [(CSV, "polish", "is unknown"), (CSV, "hex", "is unknown"), (CSV, "ascii", "not ASCII"), (None, "gbk", "Parquet")],
)
def test_an_encoding_that_cannot_apply_is_refused(read, content, encoding, told):
    with pytest.raises(DataError, match=told):
        read("a.csv", content or parquet(ROWS), encoding=encoding)


@pytest.mark.parametrize(("decimal", "value"), [("point", "1.234"), ("comma", "1234")])
def test_the_decimal_mark_can_be_named(read, decimal, value):
    assert read("a.csv", BAD["ambiguous.csv"][0], decimal=decimal) == [("How many?", value)]


def test_fields_can_be_named_and_joined(read):
    row = {"Context": "Tom has 3.", "Ask": "How many?", "question": "unused", "Result": ["3", "three"]}
    found = read("a.jsonl", json.dumps(row), question_fields=["context", "Ask"], answer_field="result")
    assert found == [("Tom has 3.\n\nHow many?", "3", "three")]


def test_a_conversation_keeps_its_turns(tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": 7, "messages": turns, "answer": 2}))
    (item,) = read_items(tmp_path / "a.jsonl")
    assert (item.id, item.messages, item.references) == ("7", turns, ["2"])


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.text("a \n\t,;|\"'{[#\\é日\u2028").map("Q{}?".format), st.integers()), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_question_survives_any_dialect(read, rows, delimiter, encoding, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("question", "answer"), *rows])
    lines = "\r\n".join(json.dumps({"question": q, "answer": a}, ensure_ascii=False) for q, a in rows)
    expected = [(question, str(answer)) for question, answer in rows]
    assert read("a.csv", text.getvalue().encode(encoding)) == read("a.jsonl", lines.encode(encoding)) == expected


@settings(max_examples=150)
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 150), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_nothing_else(read, name, place, lost, noise):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    try:
        assert read(name, content[:place] + noise + content[place + lost :])
    except DataError as error:
        assert name in str(error)
