"""The benchmark's tables and chart show the figures that they were given."""

import unittest
from xml.etree import ElementTree

from benchmark import chart
from benchmark.table import Table, medians

TABLE = Table("a <b> & c", {"slow": {"ready s": 180, "requests": 5830}, "quick": {"ready s": 1.8, "requests": 1}})


class ReportTest(unittest.TestCase):
    def test_bars_are_in_proportion_and_labelled(self) -> None:
        svg = ElementTree.fromstring(chart.draw(TABLE, highlight="quick"))
        _, quick, slow = (float(bar.attrib["width"]) for bar in svg.findall("{*}rect"))
        self.assertAlmostEqual(slow / quick, 100, delta=2)
        texts = [text.text for text in svg.findall("{*}text")]
        self.assertEqual(texts[1:], ["a <b> & c", "quick", "1.8 s, 1 request", "slow", "180 s, 5,830 requests"])

    def test_a_figure_that_a_row_lacks_is_left_blank(self) -> None:
        table = Table("title", {"a": {"x": 0.12345}, "b": {"y": 12345.6}})
        self.assertEqual(table.markdown().splitlines()[-2:], ["| a | 0.123 |        |", "| b |       | 12,346 |"])

    def test_each_figure_has_its_own_median(self) -> None:
        self.assertEqual(medians([{"x": 1, "y": 9}, {"x": 2, "y": 7}, {"x": 30, "y": 8}]), {"x": 2, "y": 8})
