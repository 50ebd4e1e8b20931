"""The `python` blocks of each page run as one script. `mkdocs build --strict` checks the rest."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.support.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def parse_exponents(text):
    return np.array(re.findall(r"^  λ\d+ +(\S+) ± (\S+)$", text, re.MULTILINE), float).reshape(
        -1, 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, capsys):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    plt.close("all")
    for target in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / target).exists(), target
    # A spectrum shown on the page must match the printed one within five standard errors, because
    # rounding differs between machines.
    if len(shown := parse_exponents(text)):
        printed = parse_exponents(capsys.readouterr().out)
        assert printed.shape == shown.shape
        assert np.all(abs(printed - shown)[:, 0] < 5 * np.hypot(printed, shown)[:, 1])
