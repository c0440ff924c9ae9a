"""Update the generated reference pages, and stage the manual in build/docs for Zensical."""

import argparse
import logging.handlers
import sys

from docs_site.reference import update_generated_sections
from docs_site.staging import REPOSITORY, stage_site_sources

from avvp_zoo.utils.writing import write_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="fail if a page is outdated, instead of writing it"
    )
    args = parser.parse_args()
    docstring_warnings = logging.handlers.BufferingHandler(sys.maxsize)
    docstring_warnings.setLevel(logging.WARNING)
    logging.getLogger("griffe").addHandler(docstring_warnings)
    for path in sorted(REPOSITORY.glob("docs/reference/*.md")):
        page = path.read_text(encoding="utf-8")
        if (updated_page := update_generated_sections(page)) != page:
            if args.check:
                sys.exit(f"{path} does not match the code. Run `make docs`, and commit the page.")
            write_text(path, updated_page)
    if docstring_warnings.buffer:
        sys.exit("\n".join(record.getMessage() for record in docstring_warnings.buffer))
    stage_site_sources(REPOSITORY / "build" / "docs")


if __name__ == "__main__":
    main()
