"""Lower layers never import higher ones."""

import ast
import graphlib
from importlib.util import resolve_name

import jobs

PACKAGE = jobs.ROOT / "mpicoll"

# From the bottom up. A part may import only from earlier lines.
LAYERS = [
    "errors _core",
    "_base",
    "_launch _layout",
    "strided",
    "_schedule",
    "_algorithms",
    "_calls",
    "_diagnosis",
    "_backends",
    "_runtime nccl",
    "_api",
    "io _mpi4py",
    "params",
    "__init__",
    "_numba _tools",
    "__main__",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}


# Each names the other's class in annotations only.
HELPERS = {"mpicoll._runtime.callback": "mpicoll._runtime.state"}


def run_time_nodes(node):
    """Every node but those under `if TYPE_CHECKING:`."""
    yield node
    for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from run_time_nodes(child)


def part_of(module):
    """The top-level module or package of mpicoll that a dotted name lies in."""
    root, _, rest = module.partition(".")
    part = rest.partition(".")[0]
    if root != "mpicoll":
        return None
    exists = part and ((PACKAGE / part).is_dir() or (PACKAGE / f"{part}.py").exists())
    return part if exists else "__init__"


def imports():
    """(file and line, importing part, imported part) for each import between parts."""
    for path in sorted(PACKAGE.rglob("*.py")):
        words = path.relative_to(jobs.ROOT).with_suffix("").parts
        for node in run_time_nodes(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(words[:-1]))
                modules = [f"{base}.{alias.name}" for alias in node.names]
            else:
                continue
            for part in set(map(part_of, modules)) - {None, words[1]}:
                yield f"{'/'.join(words)}.py:{node.lineno}", words[1], part


def test_every_part_has_a_layer():
    parts = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert parts == LEVEL.keys()


def test_imports_point_down():
    found = list(imports())
    assert ("_api", "_calls") in {(importer, imported) for _, importer, imported in found}
    upward = [
        f"{where} imports {imported}"
        for where, importer, imported in found
        if LEVEL[imported] >= LEVEL[importer]
    ]
    assert not upward


def needs_of(nodes_of):
    """By module, those that it imports. A package stands for its __init__.py."""
    paths = {
        ".".join(p.relative_to(jobs.ROOT).with_suffix("").parts).removesuffix(".__init__"): p
        for p in PACKAGE.rglob("*.py")
    }
    needs = {name: set() for name in paths}
    for name, path in paths.items():
        for node in nodes_of(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                needs[name] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                named = [f"{node.module}.{alias.name}" for alias in node.names]
                needs[name] |= {each if each in paths else node.module for each in named}
    return needs


def test_no_modules_import_each_other_in_a_circle():
    """Neither within functions nor, but for HELPERS, for the sake of types."""
    graphlib.TopologicalSorter(needs_of(run_time_nodes)).prepare()
    needs = needs_of(ast.walk)
    for helper, owner in HELPERS.items():
        needs[helper].remove(owner)
    graphlib.TopologicalSorter(needs).prepare()
