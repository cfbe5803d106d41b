"""Imports point one way."""

import ast
import re

from fedtrain.migrations import reading
from fedtrain.system import overrides
from tests.helpers import ROOT

# From the top down. A module may import from its own layer and those below.
LAYERS = [
    {"main"},
    {"cli"},
    {"__init__", "api"},
    {"sites"},
    {"studies"},
    {"backends"},
    {"trainer", "conclusion"},
    {"reports", "shipping"},
    {"federation"},
    {"models"},
    {"serving"},
    {"runs"},
    {"migrations"},
    {"algorithms", "privacy"},
    {"data"},
    {"tasks"},
    {"config"},
    {"bridge"},
    {"system"},
    {"answers", "errors", "version"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


# These are public in spite of their underscore.
STANDARD = ("_replace", "_asdict", "_make", "_exit")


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
    backends = {"estimator", "parameter_server", "federated", "newton"}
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


def test_flower_is_in_one_package():
    assert {module[:2] for module, name in imports() if name[0] == "flwr"} == {("sites", "flower")}


def test_only_two_packages_touch_private_parts():
    """Elsewhere a name with a leading underscore must be one of our own."""

    def is_private(name):
        public = name.endswith("__") and name != "__internal__" or name in STANDARD
        return name.startswith("_") and not public

    found = set()
    for path in (ROOT / "fedtrain").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        # A private name that the module never defines is inherited, perhaps from TensorFlow.
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        inherits_ours = path.parent.name in ("fast", "engines", "remote")
        for node in attributes:
            is_inherited = inherits_ours and ast.unparse(node.value) == "self"
            if is_private(node.attr) and node.attr not in own and not is_inherited:
                found.add(path.parent.name)
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                name = getattr(node.args[1], "value", None)
                if isinstance(name, str) and is_private(name):
                    found.add(path.parent.name)
    assert found == {"bridge", "flower"}


def test_only_the_code_that_puts_parts_together_gets_the_whole_config():
    takers = {"/".join(module) for module, name in imports() if name[-1] == "Config"}
    parts = (
        "algorithms/",
        "tasks/",
        "models/",
        "bridge/",
        "system/",
        "data/readers",
        "data/tables",
    )
    assert [module for module in takers if module.startswith(parts)] == []
    federated = {module for module in takers if module.startswith("backends/federated")}
    assert federated == {
        f"backends/federated/{n}" for n in ("backend", "learner", "remote/backend")
    }


def test_no_engine_names_an_algorithm():
    built_in = re.compile("scaffold|fednova|feddyn|qffl", re.IGNORECASE)
    sources = list((ROOT / "fedtrain/backends").rglob("*.py"))
    assert sources and [path.name for path in sources if built_in.search(path.read_text())] == []


def test_the_map_names_every_package():
    page = (ROOT / "WORKSPACE.md").read_text()
    packages = [path.parent.name for path in (ROOT / "fedtrain").glob("*/**/__init__.py")]
    assert packages and [name for name in packages if f"{name}/`" not in page] == []


def test_only_the_migrations_know_an_earlier_format():
    sources = [p for p in (ROOT / "fedtrain").rglob("*.py") if p.parent.name != "migrations"]
    naming = re.compile(r"format.?[12]\b|first release", re.IGNORECASE)
    assert sources and [path.name for path in sources if naming.search(path.read_text())] == []


def test_the_migrations_override_just_the_functions_that_are_marked_for_it():
    text = "".join(path.read_text() for path in (ROOT / "fedtrain").rglob("*.py"))
    marked = sorted(re.findall(r"@overridable\s+def (\w+)", text))
    with reading.for_run({"format_version": 1, "data": ""}):
        overridden = [name.rpartition(".")[2] for name in overrides.active()]
    assert sorted([*overridden, "_without_signed_zeros"]) == marked


def test_only_tasks_and_the_lists_of_choices_name_a_task():
    naming = re.compile(
        r'"(classification|regression|multilabel|next_token|counts)"'
        r"|(import|isinstance).*\b(Classification|Regression|Multilabel|NextToken|Survival|EventCounts)\b"
    )
    sources = [p for p in (ROOT / "fedtrain").rglob("*.*") if p.suffix in (".py", ".html")]
    found = {p.name for p in sources if p.parent.name != "tasks" and naming.search(p.read_text())}
    # The options list the choices of --task, and the native step those that it supports.
    assert found == {"common.py", "scopes.py", "dense_sgd.py"}
