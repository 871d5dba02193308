"""The accuracy figure can be read, whatever the settings are named and however many there are."""

import itertools

import pytest
from acdir_server.metrics.evaluation_plots import Point, accuracy_figure, image_bytes
from acdir_server.metrics.intervals import proportion
from acdir_server.metrics.plot_text import Lettering

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib warns of each character that it draws as a box.


@pytest.mark.parametrize("tasks", [["sums"], ["sums", "算术", "$x$"]])
@pytest.mark.slow
def test_the_legend_and_the_notes_cover_nothing(tasks):
    names = ["基线", "极限", "a very long name " * 9, *(f"critic, confidence_threshold=0.{n}" for n in range(4))]
    curves = {
        name: [Point(10 + tries + at / 9, proportion(38 + tries, 41), f"max_tries={tries}") for tries in (1, 3)]
        for at, name in enumerate(names)
    }
    figure = accuracy_figure(dict.fromkeys(tasks, curves))
    figure.draw_without_rendering()
    [legend] = figure.legends
    assert len({each.get_text() for each in legend.get_texts()}) == len(names)
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    for axes in figure.axes:
        assert not legend.get_window_extent().overlaps(axes.get_tightbbox())
        notes = [each.get_window_extent() for each in axes.texts if each.get_text()]
        assert len(notes) == 2 * len(names)
        assert not any(one.overlaps(other) for one, other in itertools.combinations(notes, 2))
        assert all(axes.bbox.contains(*corner) for note in notes for corner in note.corners())
    assert image_bytes(figure, "pdf").startswith(b"%PDF")


def test_a_character_takes_an_installed_font_or_else_latin_letters(monkeypatch):
    from matplotlib import font_manager, get_data_path

    bundled = [each for each in font_manager.fontManager.ttflist if each.fname.startswith(get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    lettering = Lettering(["é の", "基线"])  # Matplotlib's STIX has the Japanese letter.
    assert lettering.literal("é の 基线 $") == r"é の JiXian \$" and "STIXGeneral" in lettering.families
