"""The manual's links lead somewhere, and the README lists every page."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text()) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_no_link_is_broken():
    every = [
        (page, link)
        for page in (README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *PAGES)
        for link in links(page)
    ]
    assert every
    assert [(page.name, link) for page, link in every if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {ROOT / link for link in links(README)} == set()
