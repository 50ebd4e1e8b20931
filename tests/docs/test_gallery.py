"""The gallery page is up to date with the catalogue."""

import runpy

import lyapjax as lj
from lyapjax.systems import CATALOGUE
from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def test_gallery_page_matches_generator():
    gallery = runpy.run_path(str(DOCS_DIRECTORY / "images/gallery.py"))
    assert set(gallery["VIEWS"]) == set(CATALOGUE)
    for heading in lj.systems.GROUPS:
        assert (DOCS_DIRECTORY / "images" / gallery["get_image_name"](heading)).is_file()
    page_text = (DOCS_DIRECTORY / "gallery.md").read_text(encoding="utf-8")
    assert page_text == gallery["format_page"](), "Run docs/images/gallery.py."
