"""Staging the manual in the repository's layout, so that one relative link works on GitHub and the site."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from nbconvert import MarkdownExporter

REPOSITORY = Path(__file__).resolve().parents[2]
_PAGES = ("*.md", "tests/golden/README.md", "docs/**/*.md")
_ASSETS = ("docs/images/*", "docs/*.css")
# Source files that pages link to. Each is shown as a page, because a browser would download it.
_LISTINGS = {"examples/*.py": "python", "CITATION.cff": "yaml"}
_NOTEBOOK = Path("docs/tutorial.ipynb")


def _iter_files(*patterns: str) -> Iterator[tuple[Path, bytes]]:
    for path in (path for pattern in patterns for path in REPOSITORY.glob(pattern)):
        yield path.relative_to(REPOSITORY), path.read_bytes()


def _redirect_links(page: str) -> bytes:
    """Point the links to source files and to the notebook at their pages."""
    return re.sub(r"(\]\([\w./]+\.(?:py|cff))\)", r"\1.md)", page).replace(".ipynb)", ".md)").encode()


def _iter_site_sources() -> Iterator[tuple[Path, bytes]]:
    yield from _iter_files(*_ASSETS)
    for path, content in _iter_files(*_PAGES):
        yield path, _redirect_links(content.decode())
    for pattern, language in _LISTINGS.items():
        for path, code in _iter_files(pattern):
            yield Path(f"{path}.md"), f"# `{path.as_posix()}`\n\n```{language}\n{code.decode()}```\n".encode()
    page, resources = MarkdownExporter().from_filename(str(REPOSITORY / _NOTEBOOK))
    yield _NOTEBOOK.with_suffix(".md"), _redirect_links(page)
    for name, image in resources["outputs"].items():
        yield _NOTEBOOK.with_name(name), image


def stage_site_sources(output_dir: Path) -> None:
    shutil.rmtree(output_dir, ignore_errors=True)
    for path, content in _iter_site_sources():
        (output_dir / path).parent.mkdir(parents=True, exist_ok=True)
        (output_dir / path).write_bytes(content)
