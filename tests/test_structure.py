"""Limits on the source: the size of functions, and no circle of imports."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = "fedtide", "fedtide_client", "fedtide_proto", "fedtide_server", "fedtide_strategies"
MOST_LINES, MOST_PARAMETERS = 70, 8
PYTHON_COMMANDS = {
    "fedtide/api.py": {"simulate", "run"},
    "fedtide/comparison/__init__.py": {"compare"},
    "fedtide/flower/hosting.py": {"join"},
    "fedtide/flower/strategy.py": {"__init__"},
}
"""Their keywords are the options of a command, or those of Flower's FedAvg."""


def is_command(path, function):
    in_cli = path.startswith("fedtide/cli/") and not function.name.startswith("_")
    return in_cli or function.name in PYTHON_COMMANDS.get(path, ())


@pytest.fixture(scope="module")
def functions():
    folders = "fedtide", "client", "server", "strategies", "proto"
    return [
        (path.relative_to(ROOT).as_posix(), node)
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]


def test_no_function_is_too_long(functions):
    assert len(functions) > 1000
    starts = {f: f.body[0].lineno if is_command(path, f) else f.lineno for path, f in functions}
    assert [(path, f.name) for path, f in functions if f.end_lineno - starts[f] >= MOST_LINES] == []


def test_no_function_has_too_many_parameters_but_for_the_options_of_commands(functions):
    def parameters(function):
        nodes = ast.iter_child_nodes(function.args)
        return sum(isinstance(node, ast.arg) and node.arg != "self" for node in nodes)

    long = [(path, f) for path, f in functions if parameters(f) > MOST_PARAMETERS]
    assert [(path, f.name) for path, f in long if not is_command(path, f)] == []


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 150
