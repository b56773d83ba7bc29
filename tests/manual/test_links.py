"""Every link within the project leads to a file, and to a heading if it names one."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import PAGES, ROOT, anchors, links


def resolves(page, link):
    url = urlsplit(link)
    target = ((ROOT / page).parent / unquote(url.path)) if url.path else ROOT / page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    internal = [link for link in links(page) if not urlsplit(link).scheme]
    assert [link for link in internal if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}
