import re

import pytest

from art_unsloth.dashboard.services.charts import Chart, Line
from art_unsloth.dashboard.ui.plots import plot


@pytest.mark.parametrize("values", [[0], [0, 0], [5, 5], [-3, 1e-12], [1e-300, 0], [-1e100, 1e100]])
def test_every_point_falls_inside_the_picture(values):
    drawn = plot(Chart("Reward", "", [Line(0, list(range(len(values))), values, values)]))
    points = re.findall(r'cx="([^"]+)" cy="([^"]+)"', drawn)
    assert len(points) == len(values)
    assert all(0 < float(x) < 300 and 0 < float(y) < 150 for x, y in points)
