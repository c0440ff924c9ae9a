import linecache
import sys
from itertools import count
from types import ModuleType

import pytest

from avvp_zoo.config.definitions import hash_definition
from avvp_zoo.config.source_files import SCRIPT_FILENAME, collect_source_files

SOURCE = """
from functools import lru_cache
import torch
from torch.nn.functional import relu as activate

API_KEY = "secret"
OPTIONS = {"gain": [0.5]}
KERNEL = torch.tensor([1.0, 2.0])
DEVICE = "cpu"
OFFSET = 3
CALLS = []

@lru_cache
def get_gain():
    return OPTIONS["gain"][0]

class Base:
    power = 2

class Gain(Base):
    call_count = 0

    @torch.no_grad()
    def apply(self, values: list, offset=OFFSET):
        CALLS.append(values)
        Gain.call_count += 1
        return activate(KERNEL.to(DEVICE) * get_gain() + offset) ** self.power

class Penalty:
    def apply(self):
        return 7
"""
NEUTRAL_EDITS = [
    ("class Gain(Base):", '# A comment\n\n\nclass Gain(Base):\n    """A docstring."""'),
    ("values: list, ", "\n        values: tuple,\n"),
    ("return 7", "return 8"),
    ('"cpu"', '"cuda:0"'),
    ("secret", "other"),
]
BEHAVIOURAL_EDITS = [
    ("[0.5]", "[0.25]"),
    ("2.0]", "3.0]"),
    ("OFFSET = 3", "OFFSET = 4"),
    ('"][0]', '"][0] * 2'),
    ("power = 2", "power = 3"),
    ("relu as", "gelu as"),
    ("+ offset", "- offset"),
]
FILE_NUMBERS = count()


@pytest.fixture
def define_class(monkeypatch, tmp_path):
    def define(source, origin):
        filename = str(tmp_path / f"source_{next(FILE_NUMBERS)}.py")
        module = ModuleType("gain_module" if origin == "module" else "__main__")
        if origin == "notebook":  # IPython keeps a cell's source only in linecache.
            monkeypatch.setitem(
                linecache.cache, filename, (len(source), None, source.splitlines(True), filename)
            )
        else:
            module.__file__ = filename
            (tmp_path / filename).write_text(source)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, filename, "exec"), vars(module))
        return module.Gain

    return define


@pytest.mark.parametrize("origin", ["module", "script", "notebook"])
def test_definition_hash_covers_only_reachable_code(define_class, origin):
    cls = define_class(SOURCE, origin)
    expected = hash_definition(cls)
    assert expected == "v2:942c866359961eb7"  # Checkpoints store it, so it must not vary.
    cls().apply([1])
    assert hash_definition(cls) == expected
    for old, new in NEUTRAL_EDITS + BEHAVIOURAL_EDITS:
        assert old in SOURCE
        actual = hash_definition(define_class(SOURCE.replace(old, new), origin))
        assert (actual == expected) == ((old, new) in NEUTRAL_EDITS), new


def test_definition_hash_ignores_file_edit_until_reload(define_class, tmp_path):
    cls = define_class(SOURCE, "module")
    expected = hash_definition(cls)
    (tmp_path / sys.modules["gain_module"].__file__).write_text(SOURCE.replace("+ offset", "- 2 * offset"))
    assert hash_definition(cls) == expected


@pytest.mark.parametrize("origin", ["script", "notebook"])
def test_script_excerpt_is_importable_and_omits_unrelated_code(define_class, origin):
    limits = (
        "from dataclasses import dataclass\n@dataclass\nclass Limits:\n    top: int = 1\nLIMITS = Limits(9)"
    )
    source = limits + SOURCE.replace("+ offset", "+ offset + LIMITS.top")
    cls = define_class(source, origin)
    excerpt = collect_source_files([cls])[SCRIPT_FILENAME]
    assert "secret" not in excerpt and "Penalty" not in excerpt
    assert hash_definition(define_class(excerpt, "module")) == hash_definition(cls)
