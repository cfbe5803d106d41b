"""Imports point one way."""

import ast

from tests.helpers import ROOT

# From the top down. A module may import from its own layer and those below.
LAYERS = [
    {"main"},
    {"cli"},
    {"__init__", "api"},
    {"backends"},
    {"trainer"},
    {"reports"},
    {"models"},
    {"serving"},
    {"runs"},
    {"algorithms"},
    {"data"},
    {"tasks"},
    {"config"},
    {"bridge", "system", "errors", "version"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports():
    """(the importing module's parts below fedtrain, the imported name's parts)"""
    for path in (ROOT / "fedtrain").rglob("*.py"):
        module = path.relative_to(ROOT / "fedtrain").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, (stem + alias.name).split(".")) for alias in node.names)


def test_layers():
    ours = [(module, (*name, "__init__")[1]) for module, name in imports() if name[0] == "fedtrain"]
    assert len(ours) > 100
    assert [(module, name) for module, name in ours if LEVEL[name] < LEVEL[module[0]]] == []


def test_backends_do_not_import_each_other():
    backends = {"estimator", "parameter_server", "federated"}
    pairs = [
        (module[1], name[2])
        for module, name in imports()
        if module[0] == "backends" and name[:2] == ["fedtrain", "backends"] and name[2] in backends
    ]
    assert pairs and [pair for pair in pairs if pair[0] != pair[1]] == []


def test_each_library_has_its_place():
    users = {"absl": set(), "rich": set(), "tensorflow": set(), "tensorflow_federated": set()}
    for module, name in imports():
        users.get(name[0], set()).add(module[0] if module[0] in ("cli", "bridge") else module[-1])
    assert users == {
        "absl": {"cli"},
        "rich": {"cli"},
        "tensorflow": {"bridge"},
        "tensorflow_federated": {"_tff"},
    }
