"""What the core's files import. For cycles, imports in functions and for types count too."""

import ast
import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
SEAM = "hal_core.runtime.tensors.tensor", "hal_core.ops.tensor_methods"


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """Return what each module imports. A name from a lazy package counts as its own module."""
    paths = {module_of(path): path for path in sorted(ROOT.glob("hal_core/**/*.py"))}

    def named(path):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, "") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((source, alias.name) for alias in node.names)

    stubs = ROOT.glob("hal_core/**/__init__.pyi")
    lazy = {(module_of(stub), name): source for stub in stubs for source, name in named(stub)}

    def target(source, name):
        return (
            f"{source}.{name}" if f"{source}.{name}" in paths else lazy.get((source, name), source)
        )

    return {
        module: {target(*pair) for pair in named(path)} & paths.keys()
        for module, path in paths.items()
    }


def cycles(graph):
    reach = {module: set(targets) for module, targets in graph.items()}
    for middle in graph:
        for targets in reach.values():
            if middle in targets:
                targets |= reach[middle]
    return {frozenset(other for other in reach[one] if one in reach[other]) for one in graph}


def test_no_cycle_spans_more_than_three_files_but_through_the_tensors_seam():
    graph = imports()
    assert max(map(len, cycles(graph))) > 3
    graph[SEAM[0]].remove(SEAM[1])
    assert [sorted(cycle) for cycle in cycles(graph) if len(cycle) > 3] == []


def test_a_plain_network_loads_no_array_or_integer_operations():
    program = """
        import sys, numpy as np, hal_core as hal
        ones = hal.device("cpu").tensor(np.ones((2, 2, 2, 2), np.float32))
        y = hal.max_pool(hal.Conv(ones)(ones), 1).reshape(2, 2)
        print(hal.matmul(y, y).numpy().sum(), *sys.modules)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    total, *modules = subprocess.check_output(command, text=True).split()
    loaded = {name.rpartition(".")[2] for name in modules if name.startswith("hal_core.")}
    assert float(total) == 512 and {"conv", "matmul"} <= loaded
    assert not loaded & {"map", "reduce", "gather", "pad", "softmax", "_quantized", "expression"}
