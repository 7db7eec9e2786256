"""Imports point one way, also inside functions, and our own types are named."""

import ast
import graphlib
import re

from support import ROOT

PACKAGE = ROOT / "t5_finetune"
# Each may import those after it. The modules at the package's top level come last.
ORDER = [
    "cli",
    "jobs",
    "runs",
    "serving",
    "training",
    "decoding",
    "engines",
    "weights",
    "feed",
    "model",
    "text",
    "machine",
    "settings",
]
ENTRY_POINTS = {"t5_finetune", "t5_finetune.__main__"}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.name != "tokenization_t5_pegasus.py"  # it runs only as a copy, beside an export
}


def imported_by(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in FILES else node.module)
    return found


def rank(module):
    package = module.split(".")[1]
    return ORDER.index(package) if (PACKAGE / package).is_dir() else len(ORDER)


def test_imports_follow_the_order_and_form_no_circle():
    graph = {module: imported_by(module) & set(FILES) - {"t5_finetune"} for module in FILES}
    graphlib.TopologicalSorter(graph).prepare()
    backwards = [(a, b) for a in set(FILES) - ENTRY_POINTS for b in graph[a] if rank(b) < rank(a)]
    assert not backwards


def test_only_the_engines_and_tensorflows_own_formats_import_a_backend():
    users = {module for module in FILES if {"jax", "tensorflow"} & {name.split(".")[0] for name in imported_by(module)}}
    assert {module for module in users if ".engines." not in module} == {
        "t5_finetune.machine.tensorflow",
        "t5_finetune.weights.bert4keras",
        "t5_finetune.decoding.serve",
    }


def test_only_the_command_line_prints():
    printing = {module for module, path in FILES.items() if re.search(r"(?<![.\w])print\(", path.read_text("utf-8"))}
    programs = {"t5_finetune.decoding.serve", "t5_finetune.jobs.selftest_checks"}
    assert not {module for module in printing - programs if ".cli." not in module}


def test_no_type_of_ours_is_passed_as_any():
    ours = r"\b(model|engine|tokenizer|trainer|stepper|predictor|batch|checkpoint|feed|run|cache|state)\b"
    untyped = re.compile(ours + r": (Any|dict\[str, Any\]|Mapping\[str, Any\])\b")
    assert not [module for module, path in FILES.items() if untyped.search(path.read_text("utf-8"))]
