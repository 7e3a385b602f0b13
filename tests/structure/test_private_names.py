"""No package reads another's private names.

A package is `actors`, `registry`, `supervisors`, a directory under `runtime`, or the modules of `runtime` itself,
which all of `runtime` may import. The scan knows no types, so it misses an attribute whose name both packages use.
"""

import ast
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOP = ("actors", "registry", "supervisors", "runtime")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def package_of(parts):
    """Of a dotted name."""
    is_nested = parts[0] == "runtime" and parts[1:] and (ROOT / "runtime" / parts[1]).is_dir()
    return ".".join(parts[: 2 if is_nested else 1])


def definitions(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def imported(node, module):
    """The dotted names that a node imports, each as a list."""
    match node:
        case ast.Import(names):
            return [each.name.split(".") for each in names]
        case ast.ImportFrom(source, names, level):
            start = [*(module[:-level] if level else ()), *(source.split(".") if source else ())]
            return [[*start, each.name] for each in names]
    return []


def attribute(node):
    match node:
        case ast.Attribute(ast.Attribute(ast.Name(root))) if root in sys.stdlib_module_names:
            pass  # such as asyncio.Handle._run
        case ast.Attribute(_, name) | ast.Call(
            ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]
        ):
            return name
    return ""


def offences(sources):
    """`sources` maps each file's path to its text."""
    trees = {Path(path).with_suffix("").parts: list(ast.walk(ast.parse(text))) for path, text in sources.items()}
    owners = defaultdict(set)
    for module, nodes in trees.items():
        for name in filter(is_private, definitions(nodes)):
            owners[name].add(package_of(module))
    for module, nodes in trees.items():
        own, reader = package_of(module), ".".join(module)
        for node in nodes:
            for parts in imported(node, module):
                is_shared = module[0] == package_of(parts) == "runtime"
                if parts[0] in TOP and package_of(parts) != own and any(map(is_private, parts[1 + is_shared :])):
                    yield f"{reader} imports {'.'.join(parts)}"
            if (name := attribute(node)) in owners and own not in owners[name]:
                yield f"{reader} uses {name} of {' or '.join(sorted(owners[name]))}"


@pytest.mark.slow
def test_no_package_reads_anothers_private_names():
    files = [file for top in TOP for file in (ROOT / top).rglob("*.py")]
    assert sorted(set(offences({file.relative_to(ROOT): file.read_text() for file in files}))) == []


@pytest.mark.parametrize(
    ("reader", "code", "offends"),
    [
        ("runtime/cli/a.py", "from runtime.journal._store import Store", True),
        ("runtime/cli/a.py", "from runtime.journal import _store", True),
        ("runtime/cli/a.py", "from ..journal._store import Store", True),
        ("runtime/cli/a.py", "import actors._process", True),
        ("runtime/cli/a.py", "from runtime._keys import _hidden", True),
        ("runtime/cli/a.py", "store._rows", True),
        ("runtime/cli/a.py", "store._rows = []", True),
        ("runtime/cli/a.py", "getattr(store, '_rows')", True),
        ("runtime/cli/a.py", "class Mine(Store):\n  def f(self): self._flush()", True),
        ("runtime/_a.py", "store._rows", True),
        ("registry/a.py", "from runtime._keys import system_key", True),
        ("runtime/cli/a.py", "from runtime._keys import system_key", False),
        ("runtime/cli/a.py", "from ._paths import Paths", False),
        ("runtime/journal/a.py", "from runtime.journal._store import Store; store._rows", False),
    ],
)
def test_the_scan_tells_an_offence_from_what_is_allowed(reader, code, offends):
    store = "class Store:\n  def _flush(self): self._rows = []"
    assert bool(list(offences({"runtime/journal/_store.py": store, reader: code}))) is offends
