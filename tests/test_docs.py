"""The README and the manual say only what runs."""

import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
import scripts

import daskrig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    text = page.read_text()
    for match in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.M | re.S):
        before = text[: match.start()].rstrip().rpartition("\n")[2]
        yield "<!-- not run:" not in before, textwrap.dedent(match[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(blocks(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path):
    for _, code in blocks(page):
        compile(code, page.name, "exec")
    scripts.run(tmp_path, "\n".join(code for runs, code in blocks(page) if runs))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_that_exist(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_demo_finds_galaxies_and_writes_its_picture_and_report(tmp_path):
    out, err = scripts.run(tmp_path, (ROOT / "examples" / "galaxies.py").read_text())
    assert "The tiled result equals the whole-image result." in out
    assert int(re.search(r"Found (\d+) galaxies", out)[1]) > 300
    assert "sharpen" in err
    assert (tmp_path / "galaxies.png").read_bytes().startswith(b"\x89PNG")
    assert "sharpen" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_manual_lists_the_messages_that_users_meet(cluster):
    hook = runpy.run_path(str(ROOT / "docs" / "hooks" / "messages.py"))
    listed = [text for path in hook["SOURCE"].rglob("*.py") for text in hook["messages"](path)]
    for mistake in (
        lambda: cluster.wait(3),
        lambda: cluster.map(abs, [1], [1, 2]),
        lambda: cluster.map(abs, [1], retries=-1),
        lambda: cluster.tiles(abs, "missing.xyz"),
    ):
        with pytest.raises(ValueError) as caught:
            mistake()
        met = " ".join(str(caught.value).split())
        assert any(re.fullmatch(re.escape(text).replace("…", ".*"), met) for text in listed), met


def users_pages():
    """The text of the pages that come before the maintainers' in the navigation."""
    navigation = (ROOT / "mkdocs.yml").read_text().partition("Maintaining it")[0]
    names = re.findall(r"[\w-]+\.md", navigation)
    return "\n".join((ROOT / "docs" / name).read_text() for name in names)


def test_the_users_pages_name_all_that_is_public():
    methods = [name for name in dir(daskrig.Cluster) if not name.startswith("_")]
    arguments = inspect.signature(daskrig.Cluster.tiles).parameters.keys() - {"self"}
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", users_pages(), re.S))
    assert {*daskrig.__all__, *methods, *arguments} - set(re.findall(r"\w+", code)) == set()
