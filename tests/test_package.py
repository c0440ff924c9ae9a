import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import avvp_zoo
from avvp_zoo.errors import suggest_name

REPOSITORY = Path(__file__).resolve().parents[1]
LAYERS = [
    "cli",
    "tuning",
    "sharing",
    "reports",
    "review",
    "benchmark",
    "stages",
    "engine",
    "annotations",
    "inference",
    "extraction",
    "checking",
    "checkpoints",
    "migrations",
    "models",
    "evaluation",
    "text",
    "data",
    "metrics",
    "config",
]


def get_layer_index(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def iter_imports():
    """Yield each file's top-level package or module, with each module of the package that it imports."""
    package = REPOSITORY / "avvp_zoo"
    for path in set(package.rglob("*.py")) - {package / "__main__.py", package / "__init__.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("avvp_zoo."):
                yield path.relative_to(package).parts[0].removesuffix(".py"), node.module


def test_imports_follow_layer_order():
    for importer, module in iter_imports():
        # The demo data holds a prompt table for the templates, and a `Lineage` names a type of `data`.
        if (importer, module) not in [
            ("data", "avvp_zoo.text.templates"),
            ("migrations", "avvp_zoo.checkpoints.format"),  # only for a type annotation
            ("structures", "avvp_zoo.data.features.identity"),
        ]:
            assert get_layer_index(module.split(".")[1]) >= get_layer_index(importer), (importer, module)


def test_utils_import_only_utils_and_errors():
    used = {module.split(".")[1] for importer, module in iter_imports() if importer == "utils"}
    assert used == {"utils", "errors"}


def test_every_public_name_resolves():
    assert all(getattr(avvp_zoo, name) is not None for name in avvp_zoo.__all__)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "avvp_zoo", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in process.stdout
    assert not re.search(r"\| +(torch|numpy|mmengine)$", process.stderr, re.MULTILINE)


def test_documented_structures_exist():
    from avvp_zoo import structures

    page = (REPOSITORY / "docs/reference/slots.md").read_text(encoding="utf-8")
    outputs = set(re.findall(r"\) → ([A-Z]\w+)", page))
    assert "Attended" in outputs
    assert outputs <= set(vars(structures))


def test_api_reference_lists_every_public_name():
    page = (REPOSITORY / "docs/reference/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^<!-- generated: avvp_zoo\.(\w+) ", page, re.MULTILINE)) == set(avvp_zoo.__all__)


def test_messages_name_pages_that_exist():
    sources = [*REPOSITORY.glob("avvp_zoo/**/*.py"), *REPOSITORY.glob("configs/**/*.py")]
    sources += [*REPOSITORY.glob("benchmarks/*.py"), REPOSITORY / "benchmarks/results/methods.yml"]
    text = "\n".join(path.read_text(encoding="utf-8") for path in sources)
    pages = set(re.findall(r"docs/[\w/]+\.md", text))
    assert pages
    assert not {page for page in pages if not (REPOSITORY / page).exists()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_epoch", "Did you mean 'max_epochs'?"),
        ("VAL_INTREVAL", "Did you mean 'val_interval'?"),
        ("epoch", "Did you mean 'max_epochs'?"),
        ("dropout", "Valid names are max_epochs, val_interval."),
    ],
)
def test_suggest_name_offers_only_close_names(name, expected):
    assert suggest_name(name, ["max_epochs", "val_interval"]) == expected
