from xml.etree import ElementTree

from kvgrove.bench.attention_plot import plot_times
from kvgrove.bench.report import write_plot

COMMON = {"attended_tokens": 100, "floor_us": 10, "flashinfer_us": 80, "baseline": "flashinfer"}
ROWS = [
    COMMON | {"batch": "$x^$ <b>&", "distinct_tokens": 12, "kvgrove_us": 20, "speedup": 4},
    COMMON
    | {"batch": "b", "distinct_tokens": 100, "kvgrove_us": 100, "speedup": 0.8, "xqa_us": 160},
]


def test_marks_are_shares_of_the_baseline_and_a_loss_is_not_cut_off():
    (axes,) = plot_times(ROWS, "title").axes
    floors, xqa = axes.collections
    assert [bar.get_width() for bar in axes.patches] == [0.25, 1.25, 1, 1]
    assert [line[0, 0] for line in floors.get_segments()] == [0.125, 0.125]
    assert xqa.get_offsets()[-1].tolist() == [2, 1]
    assert axes.get_xlim()[1] > 2


def test_an_svg_is_small_and_repeatable_and_holds_names_as_text(tmp_path):
    paths = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for path in paths:
        write_plot(path, plot_times(ROWS, "$5 to $6"))
    first, second = (path.read_bytes() for path in paths)
    assert first == second
    assert len(first) < 20_000
    texts = set(ElementTree.fromstring(first).itertext())
    assert {"$x^$ <b>&", "$5 to $6", "12% distinct", "4.00x", "FlashInfer", "floor", "XQA"} <= texts
