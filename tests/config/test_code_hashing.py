import sys
from pathlib import Path
from types import ModuleType

import pytest

from avvp_zoo.config.code_hashing import hash_built_in_code, hash_user_code
from avvp_zoo.migrations.zero_shot import SparseCoding

SOURCE = '''
from dataclasses import dataclass

@dataclass
class Gain:
    factor: float = 0.5

    def apply(self, values, mode=None):
        if mode in {"a", "b"}:
            return [value * self.factor for value in values]
        return f"{values['x']:>{self.factor}} \\N{MELTING FACE}"

    @property
    def is_enabled(self):
        return True

    @staticmethod
    def get_text():
        return """one
two"""
'''
COSMETIC_EDITS = [
    ("\nfrom dataclasses", '"""A module docstring."""\nfrom dataclasses'),
    ("class Gain:", 'class Gain:  # A comment\n    """A class docstring."""'),
    ("= 0.5\n", '= 5e-1\n    """An attribute docstring."""\n'),
    ("mode=None):", 'mode = None,\n    ):\n        """A method docstring."""\n'),
    ('{"a", "b"}', "({'a',\n u'b'})"),
    ("}} \\N", '}}" " " "\\N'),
]
BEHAVIOURAL_EDITS = [
    ("0.5", "0.25"),
    ("value * self", "value + self"),
    ("mode=None", "mode=0"),
    (":>{", ":<{"),
    ("'x'", "'y'"),
    ("return True", "return 1"),
    ("\ntwo", "\n two"),
]


@pytest.fixture(params=["module", "script", "exec"])
def hash_source(request, monkeypatch, tmp_path):
    """Hashes `Gain` as defined in an imported module, in a script or notebook, or with no source file."""

    def compute_hash(source):
        file = tmp_path / f"source_{len(list(tmp_path.iterdir()))}.py"
        file.write_text(source)
        module = ModuleType("gain_module" if request.param == "module" else "__main__")
        if request.param == "module":
            module.__file__ = str(file)
            monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, "<no file>" if request.param == "exec" else str(file), "exec"), vars(module))
        (code_hash,) = hash_user_code([module.Gain]).values()
        return code_hash

    return compute_hash


def test_code_hash_ignores_comments_docstrings_and_formatting(hash_source):
    expected = hash_source(SOURCE)
    for old, new in COSMETIC_EDITS:
        assert old in SOURCE
        assert hash_source(SOURCE.replace(old, new)) == expected, new


def test_code_hash_changes_with_behaviour(hash_source):
    sources = [SOURCE, *(SOURCE.replace(old, new) for old, new in BEHAVIOURAL_EDITS)]
    assert len(set(map(hash_source, sources))) == len(sources)


@pytest.mark.parametrize(
    ("hash_source", "expected"),
    [("module", "v2:2710d2ca1fcefd9e"), ("script", "v2:3fb6fde881c030d5")],
    indirect=["hash_source"],
)
def test_code_hash_is_identical_on_every_python(hash_source, expected):
    """Python 3.12 to 3.15 all give these. Stored runs hold such hashes, so a change needs a migration."""
    assert hash_source(SOURCE) == expected


def test_built_in_hash_covers_legacy_zero_shot_modules(monkeypatch):
    expected = hash_built_in_code([SparseCoding])
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path).replace(b"a doorbell", b"a gong"))
    assert hash_built_in_code([SparseCoding]) != expected
