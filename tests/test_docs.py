"""Every Python example in the README and the manual runs, and every link leads somewhere.

A page's `python` blocks run in order, in one namespace. A `py` block is an example that downloads
a model: it runs alone, with pkvjax's exports in scope.
"""

import re
import shutil
from pathlib import Path

import pytest

import pkvjax
from pkvjax.engine import sizing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODEL = "HuggingFaceTB/"
# Their examples take long to compile.
SLOW_PAGES = (
    "decoding",
    "layers",
    "llm",
    "masks",
    "models",
    "recurrent",
    "rollouts",
    "sequences",
    "sharding",
    "training",
)


def read(page):
    return page.read_text(encoding="utf-8")


def source(page, language):
    """The page with all but those blocks blanked, so that tracebacks give its line numbers."""
    lines, inside = [], False
    for line in read(page).splitlines():
        fence = line.startswith("```")
        lines.append(line if inside and not fence else "")
        inside = line == f"```{language}" if fence else inside
    return "\n".join(lines)


def examples():
    for page in PAGES:
        for language in ("python", "py"):
            code = source(page, language)
            marks = [pytest.mark.hub] if HUB_MODEL in code else []
            if marks or page.stem in SLOW_PAGES:
                marks.append(pytest.mark.slow)
            if code.strip():
                yield pytest.param(page, language, marks=marks, id=f"{page.stem}-{language}")


@pytest.mark.parametrize(("page", "language"), list(examples()))
def test_examples_run(page, language, request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("hub"):
        request.getfixturevalue("smollm2")
    # The examples read their config as from the root of a clone, but must not save into this one.
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/tiny.json", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    # An engine would take most of a card that other workers need, and JAX never gives it back.
    monkeypatch.setattr(sizing, "_SHARE_OF_ACCELERATOR", 0.02)
    exports = pkvjax.__all__ if language == "py" else ()
    namespace = {"__name__": __name__} | {name: getattr(pkvjax, name) for name in exports}
    exec(compile(source(page, language), str(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", read(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist"
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading {anchor}"
