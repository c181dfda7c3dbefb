"""The links and the length of the manual's pages."""

import re

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MAX_TASK_PAGE_LINES = 100


def read_prose(path):
    """Return the text of `path` without its code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text())


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]


def test_relative_links_resolve():
    broken_links = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read_prose(page))
        if not (target := page.parent / file if file else page).exists()
        or (anchor and anchor not in list_anchors(target))
    ]
    assert not broken_links


def test_task_pages_are_short_and_start_with_a_command():
    for page in (ROOT / "docs").glob("*.md"):
        if page.stem not in ("architecture", "speed"):
            lines = page.read_text().splitlines()
            assert len(lines) <= MAX_TASK_PAGE_LINES, page.name
            assert {"```console", "```python"} & set(lines[:5]), page.name
