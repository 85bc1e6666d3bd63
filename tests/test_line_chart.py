from xml.etree import ElementTree

import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from fedekd_app.evaluation.clinical import _calibration_curve, _roc
from fedekd_app.reporting.pages.figures import Charts, Line
from fedekd_app.reporting.pages.line_chart import Series, line_chart


def parts(svg, tag):
    return ElementTree.fromstring(svg).findall(f".//{{*}}{tag}")


def test_a_point_stands_at_its_ticks_and_names_stay_text():
    series = [Series([10, 20, 30, 40], [-0.2, 0.1, np.nan, 0.3], "red", label="<script>&", radius=2)]
    svg = line_chart("<b>", ("x", "y"), (4, 3), series)
    texts, dots = {text.text: text.attrib for text in parts(svg, "text")}, parts(svg, "circle")
    assert [(dot.get("cx"), dot.get("cy")) for dot in dots] == [
        (texts[x]["x"], texts[y]["y"]) for x, y in (("10", "−0.2"), ("20", "0.1"), ("40", "0.3"))
    ]
    assert float(dots[0].get("cy")) > float(dots[1].get("cy")) and "<script>&" in texts


def test_one_round_a_flat_line_and_no_line_can_be_drawn(tmp_path):
    for lines in ({"a": Line([1], [0.0])}, {"a": Line([1, 2], [5e6, 5e6])}, {}):
        Charts(tmp_path).over_rounds("chart", "", "y", lines)
        svg = (tmp_path / "chart.svg").read_text()
        texts = [text.text for text in parts(svg, "text")]
        assert "nan" not in svg and "1" in texts and "1.5" not in texts


def test_the_curves_are_scikit_learns_with_ties_and_weights():
    rng = np.random.default_rng(0)
    chances, shares = rng.random(200).round(1), rng.random(200)
    present = rng.random(200) < chances
    theirs = roc_curve(present, chances, sample_weight=shares, drop_intermediate=False)[:2]
    np.testing.assert_allclose(_roc(present, chances, shares), theirs)
    theirs = calibration_curve(present, chances, n_bins=7, strategy="quantile")
    np.testing.assert_allclose(_calibration_curve(present, chances, 7), theirs)
