"""A matrix's report replaces only files that a report wrote."""

from pathlib import Path

import pytest

from acdir_server.errors import UsageError
from acdir_server.evaluation import report_files
from acdir_server.evaluation.report_files import HASHES, check_replaceable, replace_report_files
from tests.evaluation.harness import add_up, write_sums

REPORTS = ["report.md", "report.json", "report.csv", "report.tex", "report.html"]


@pytest.fixture
def matrix(acdir, endpoint):
    endpoint.answer = add_up
    write_sums("sums.jsonl", 2)
    Path("m.toml").write_text('[tasks.sums]\ndata = "sums.jsonl"\n[settings.plain]')
    Path("paper").mkdir()
    return lambda *flags, **status: acdir(
        "matrix", "m.toml", "--url", endpoint.url, "--output", "paper", *flags, **status
    )


@pytest.mark.parametrize("name", [*REPORTS, "accuracy_time.png", "accuracy_time.pdf"])
def test_a_users_file_is_refused_before_any_work(matrix, name):
    Path("paper", name).write_text("My own, drawn with Matplotlib")
    error = matrix("--figures", "pdf", "--against", "time", status=2).err
    assert f"would replace {name} in paper" in error and "--output" in error
    assert [(each.name, each.read_text()) for each in Path("paper").iterdir()] == [
        (name, "My own, drawn with Matplotlib")
    ]


def test_an_edited_report_and_a_file_that_appears_during_the_run_are_kept(matrix, endpoint):
    def answer(body):
        Path("paper/report.tex").write_text("Mine")
        return add_up(body)

    endpoint.answer = answer
    Path("paper/accuracy.pdf").write_text("Not among the figures that were asked for")
    output = matrix(status=2)
    assert "100.0" in output.out and "would replace report.tex in" in output.err
    Path("paper/report.tex").rename("paper/mine.tex")
    matrix()
    assert not Path("paper/report.tex").read_text().startswith("Mine")  # So no problem was asked again.
    edited = Path("paper/report.md").read_text() + "My conclusion."
    Path("paper/report.md").write_text(edited)
    assert "would replace report.md in" in matrix(status=2).err
    assert Path("paper/report.md").read_text() == edited


def test_a_folder_without_the_list_of_hashes_resumes_but_keeps_a_users_file(matrix):
    matrix("--figures", "svg", "pdf")
    Path("paper", HASHES).unlink()
    Path("paper/report.tex").write_text(r"\documentclass{article}")
    assert "would replace report.tex in" in matrix("--figures", "svg", "pdf", status=2).err
    Path("paper/report.tex").unlink()
    matrix()
    check_replaceable(Path("paper"), [*REPORTS, "accuracy.png", "accuracy.svg", "accuracy.pdf"])


@pytest.mark.parametrize("writes", range(3))
def test_a_report_that_was_cut_short_can_be_written_again(tmp_path, monkeypatch, writes):
    def replace_some(path, content, done=[]):  # noqa: B006
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(replace(path, content))

    replace = report_files.replace_file
    replace_report_files(tmp_path, {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(report_files, "replace_file", replace_some)
        replace_report_files(tmp_path, {"a": b"2", "b": b"2"})
    replace_report_files(tmp_path, {"a": b"3", "b": b"3"})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == b"3"


def test_folders_links_and_a_damaged_list_are_named(tmp_path):
    (tmp_path / "report.md").mkdir()
    (tmp_path / "report.tex").symlink_to("gone.tex")
    with pytest.raises(UsageError, match=r"report\.md, report\.tex in"):
        check_replaceable(tmp_path, REPORTS)
    (tmp_path / HASHES).write_text("[]")
    with pytest.raises(UsageError, match="is damaged"):
        check_replaceable(tmp_path, REPORTS)
