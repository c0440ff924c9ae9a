"""Reporting the files that a suite needs and a data root lacks."""

import shlex

from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.data.downloads.catalogue import RELEASES
from avvp_zoo.data.downloads.inventory import list_file_names
from avvp_zoo.data.downloads.preparation import list_manual_downloads
from avvp_zoo.data.downloads.selection import select_files
from avvp_zoo.utils.paths import PathLike


def describe_missing_downloads(suite: str, data_root: PathLike | None) -> tuple[str | None, bool]:
    """Return a message listing the files to download, or None, and whether any row can run without them."""
    dataset_name, rows = SUITES[suite]
    release = RELEASES[dataset_name]
    root, patterns = select_files(dataset_name, data_root, None, list(rows.values()))
    missing_patterns = {pattern for pattern in patterns if not list_file_names(root, pattern)}
    missing_tables = [file.name for file in release.annotations if not (root / file.path).exists()]
    if not missing_patterns and len(missing_tables) < len(release.annotations):
        return None, True
    file_names = [
        *missing_tables,
        *(archive.name for archive in release.archives if missing_patterns & set(archive.patterns)),
        *(file.name for file in release.optional_files if file.path in missing_patterns),
    ]
    command = f"avvp prepare {dataset_name} --config {suite} --data-root {shlex.quote(str(root))}"
    lines = [f"{', '.join(file_names)}: run `{command}`"] if file_names else []
    lines += list_manual_downloads(dataset_name, root, missing_patterns)
    can_run = bool(missing_patterns) and any(
        missing_patterns.isdisjoint(select_files(dataset_name, data_root, None, [config]).files)
        for config in rows.values()
    )
    return "\n  ".join([f"{suite} needs files that {root} lacks:", *lines]), can_run
