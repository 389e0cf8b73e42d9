import json
import math
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from perfdb import Database
from solvers.registry import all_solvers
from tests.perfdb.rows import KEY, searched, trial
from tuner.reports.digest import DEFAULT, digest_entries

pytest.importorskip("matplotlib")

MARKUP = '</title></svg><script>alert("$\\x$")</script><img src=x> &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def tuned(user_db):
    version = all_solvers()["direct"].version
    wrong = trial("direct", 2, 1, version, "wrong", detail=f"why {MARKUP}")
    Database(user_db).store(searched(trial("direct", 1, 10, version), wrong, default_us=25))
    Database(user_db).store(searched(wrong, key=f"key {MARKUP}"))


@pytest.fixture
def bench(tmp_path):
    rows = [
        {"name": KEY, "time_us": 2, "torch_us": 16, "solver": "direct"},
        {"name": MARKUP, "time_us": 2, "torch_us": 1, "solver": "$\\x$<b>"},
        {"name": "fast but wrong", "time_us": 1, "torch_us": 1000, "correct": False},
    ]
    (tmp_path / "bench.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "bench.jsonl"


def test_the_page_is_whole_and_self_contained_and_names_stay_text(convtune, tuned, bench, tmp_path):
    assert convtune("report", "--bench", bench, "-o", tmp_path / "page.html").status == 0
    page = Page(tmp_path / "page.html")
    plots = {
        "Speed-up over PyTorch",
        f"Speed-up over {DEFAULT} on cpu",
        "Roofline",
        "Wins by solver",
        "Search progress",
    }
    figures = {"geomean 2.00x", "geomean 2.50x", "no candidate passed", "wrong result"}
    names = {MARKUP, f"{MARKUP}: 0.50x", f"why {MARKUP}", f"key {MARKUP}", "$\\x$<b>"}
    assert plots | figures | names <= set(page.texts)
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))


def test_an_svg_name_gives_the_headline_plot_even_without_a_database(convtune, bench, tmp_path):
    assert convtune("report", "--bench", bench, "-o", tmp_path / "plot.svg").status == 0
    assert "geomean 2.00x" in set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_bad_input_writes_nothing(convtune, user_db, bench, tmp_path):
    before = bench.read_text()
    assert "no database" in convtune("report", "--db", user_db, "-o", tmp_path / "page.html").err
    Database(user_db).prepare()
    assert "is empty" in convtune("report", "-o", tmp_path / "page.html").err
    assert convtune("report", "--bench", bench, "-o", bench).status == 2
    assert convtune("report", "--bench", bench, "-o", user_db).status == 2
    assert bench.read_text() == before and not (tmp_path / "page.html").exists()


def test_wrong_and_outdated_trials_are_neither_progress_nor_wins():
    timeline = [("wrong", 1), ("ok", 8), ("ok", 9), ("ok", 4)]
    trials = [
        trial(tile=at, time_us=us, outcome=outcome, ordinal=at) for at, (outcome, us) in enumerate(timeline)
    ]
    outdated = trial(time_us=0.5, version=0)
    entries = [searched(*trials, outdated, default_us=8, torch_us=2, device="gpu"), searched(outdated)]
    gpu, cpu = digest_entries(entries, {"gemm": 1})
    assert gpu.progress == [[math.inf, 2, 2, 1]]
    assert gpu.layers[0].speedups == {"PyTorch": 0.5, DEFAULT: 2}
    assert not cpu.layers and "outdated" in cpu.unserved[0][1]


def test_the_total_is_weighted_by_the_counts(convtune, tmp_path):
    rows = [{"name": "a", "time_us": 10, "torch_us": 30, "count": 100}, {"name": "b", "time_us": 500}]
    (tmp_path / "bench.jsonl").write_text("\n".join(map(json.dumps, rows)))
    convtune("report", "--bench", tmp_path / "bench.jsonl", "-o", tmp_path / "page.html")
    total = "1.50 ms, 3.00x over PyTorch on the 1 of 2 rows that have both times"
    assert f"Total, weighted by the counts: {total}." in Page(tmp_path / "page.html").texts


def test_the_shipped_records_can_be_shown_in_place_of_the_database(convtune, tuned, tmp_path):
    assert convtune("report", "--shipped", "-o", tmp_path / "plot.svg").status == 0
    assert "Speed-up over PyTorch on NVIDIA H100" in (tmp_path / "plot.svg").read_text()
