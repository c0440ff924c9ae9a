"""The rules for `engine/` that CONTRIBUTING.md states."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import find_spec, resolve_name
from pathlib import Path

import avvp_zoo

PACKAGE_DIR = Path(avvp_zoo.__file__).parent
PRIVATE_DEFINITION = re.compile(
    r"(?:^\s*(?:def |class )?|\b(?:self|cls)\.)(_[A-Za-z]\w*)\s*[(:=]", re.MULTILINE
)


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIR.parent).with_suffix("").parts).removesuffix(".__init__")


def iter_imported_names(path):
    """Yield the dotted names that a file imports, also inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), get_module_name(path.parent))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_engine_has_no_import_cycle():
    paths = {get_module_name(path): path for path in (PACKAGE_DIR / "engine").rglob("*.py")}
    imports = {module: set(iter_imported_names(path)) & paths.keys() for module, path in paths.items()}
    import_order = list(TopologicalSorter(imports).static_order())  # It raises CycleError, with the cycle.
    assert "avvp_zoo.engine.plan" in imports["avvp_zoo.engine.training"]
    assert sorted(import_order) == sorted(paths)


def find_private_usages(path, private_names):
    """Return the names in `private_names` that a file imports from MMEngine, accesses or overrides."""
    source = path.read_text("utf-8")
    nodes = list(ast.walk(ast.parse(source)))
    imports = [name.split(".") for name in iter_imported_names(path) if name.startswith("mmengine")]
    imported_names = {name for dotted_name in imports for name in dotted_name}
    usages = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    usages -= set(PRIVATE_DEFINITION.findall(source))  # A name that the file defines is a mere homonym.
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            base_names = {ast.unparse(base).partition(".")[0] for base in node.bases}
            if base_names & imported_names:  # In a subclass, a definition overrides MMEngine's.
                usages |= set(PRIVATE_DEFINITION.findall(ast.unparse(node)))
    return (usages | imported_names) & private_names


def test_only_runner_uses_mmengine_private_names():
    mmengine_dir = Path(find_spec("mmengine").origin).parent
    sources = (path.read_text("utf-8") for path in mmengine_dir.rglob("*.py"))
    private_names = {name for source in sources for name in PRIVATE_DEFINITION.findall(source)}
    private_names -= {"_asdict", "_fields", "_make", "_replace"}  # the public API of a named tuple
    usages = {
        get_module_name(path): find_private_usages(path, private_names) for path in PACKAGE_DIR.rglob("*.py")
    }
    assert {"_log_env", "_test_loop"} <= usages["avvp_zoo.engine.runner.runner"]
    assert "_instance_dict" in usages["avvp_zoo.engine.runner.process"]
    violations = {
        module: names
        for module, names in usages.items()
        if names and not module.startswith("avvp_zoo.engine.runner.")
    }
    assert not violations
