import re

from matplotlib.image import imread


def test_demo_checks_the_gradient_trains_and_plots(shell):
    printed = shell.expect_success("demo")
    assert "Gradient check passed" in printed
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) > 95
    assert imread("demo.png").std() > 0.05
