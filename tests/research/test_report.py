import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from mpfl.games import Chart, Sheet, Summary, load
from mpfl.report.charts import draw_chart
from mpfl.report.page import write_report
from mpfl.report.wording import data_size, excerpt, shown
from mpfl.rounds.result import EquilibriumCheck, Status
from tests.games.samples import result_at

NAMES = ["<script>alert(1)</script>", '" onload="x', "$a_{$ & 発電", "_hidden"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text.strip())


def texts_in(svg):
    return set(ElementTree.fromstring(svg).itertext())


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    series = dict.fromkeys(NAMES, np.ones(4))
    charts = [Chart(NAMES[1], kind, NAMES, series, NAMES[0]) for kind in ("lines", "stack", "dots")]
    summary = Summary({}, dict.fromkeys(NAMES, NAMES[0]), [Sheet("a", NAMES[0], NAMES[:1], [NAMES])], charts)
    result = result_at(np.ones((4, 1)), NAMES, message=NAMES[0])
    write_report(result, tmp_path / "report.html", summary, title=NAMES[0], notes=NAMES)

    page = Page(tmp_path / "report.html")
    assert set(NAMES) <= set(page.texts)
    assert not page.tags & {"script", "link", "a", "svg"}
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    sources = [value.removeprefix("data:image/svg+xml;base64,") for name, value in page.attributes if name == "src"]
    images = [base64.b64decode(source, validate=True) for source in sources]
    assert len(images) == 5
    assert all(set(NAMES) <= texts_in(image) for image in images[:3])


def test_a_failed_run_says_so_and_lists_the_discontent_first(tmp_path):
    names = [f"p{number}" for number in range(5000)]
    check = EquilibriumCheck(names, np.arange(5000.0), np.ones(5000), np.arange(5000) != 17)
    history = {"round": np.arange(3), "bits": np.arange(3), "residual": np.array([0, np.inf, np.nan])}
    result = result_at(np.ones((5000, 2)), names, status=Status.NOT_BEST_RESPONSE, check=check, history=history)
    write_report(result, tmp_path / "report.html")
    texts = [text for text in Page(tmp_path / "report.html").texts if text]
    assert "Not an equilibrium" in texts
    assert texts[texts.index("content") + 1 :][:5] == ["p17", "17.0", "1.0000", "no", "p4999"]
    assert "4,800 more rows in check.csv." in texts


def test_a_crowded_chart_keeps_the_largest():
    series = {f"owner {size}": np.full(60, float(size)) for size in range(30)}
    labels = [f"term {number}" for number in range(60)]
    assert {"owner 29", "21 others"} <= texts_in(draw_chart(Chart("", "stack", labels, series, "output")))
    assert "weight (the 40 largest of 60)" in texts_in(draw_chart(Chart("", "dots", labels, series, "weight")))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1234567.8, "1,234,568"),
        (np.float64(0.000012345678), "1.2346e-05"),
        (np.nan, "n/a"),
        (np.arange(9.0), "0, 1, 2, 3, 4, 5 and 3 more"),
        ("a\x1b[0m", "a\\x1b[0m"),
    ],
)
def test_values_are_worded_for_reading(value, text):
    assert shown(value) == text


def test_sizes_and_columns():
    assert [data_size(bits) for bits in (0, 8, 8e3, 1.2e7)] == ["0 B", "1 B", "1 kB", "1.5 MB"]
    part = excerpt(Sheet("a", "A", ["x", "y"], [np.array([120.0, -1e-9, 1]), [1, 2, 3]]), rows=2, columns=1)
    assert (part.rows, part.left_out) == ([["120.00"], ["0.00"]], "1 more row and 1 more column")


def test_a_small_coefficient_is_not_shown_as_zero():
    site = {"platelets": [100_000, 300_000], "y": [1, 2]}
    study = load("personalized", sites={"a": site, "b": site}, task="linear", target="y", coupling=1)
    [models] = study.summarize(result_at([np.array([0.4, 5.0])] * 2, "ab")).sheets
    assert excerpt(models, rows=2, columns=2).rows == [["platelets", "4e-06"], ["(intercept)", "4.2"]]
