"""What an operation may be, beyond those of the core: integers, indices, any packed operand."""

from dataclasses import dataclass

import numpy as np
import pytest

import hal_core as hal
from hal_core import contract
from hal_core.contract import Entry, Operation, Packing, Problem, Role, TensorSpec
from hal_core.runtime.copies import blocking


@dataclass(frozen=True, kw_only=True)
class LookupProblem(Problem):
    table: TensorSpec
    rows: TensorSpec
    y: TensorSpec

    @property
    def roles(self):
        return {"table": Role.CONSTANT, "rows": Role.INDEX, "y": Role.OUTPUT}

    def reference(self, table, rows):
        return table[rows]


LOOKUP = Operation(
    name="lookup",
    describe=lambda call, table, rows: LookupProblem(
        table=table, rows=rows, y=call.output(rows.shape, table.dtype)
    ),
    inputs=("table", "rows"),
    samples=lambda draw: [],
)


def reversed_table(problem, error=0):
    """An entry whose packing reverses operand 0."""

    def pack(stream, buffers, workspace):
        table = blocking.fetch(stream, buffers[0], problem.table)
        blocking.store(stream, buffers[1], problem.table, table[::-1])

    def run(stream, buffers, workspace):
        table, rows = map(blocking.fetch, [stream] * 2, buffers, problem.operands[:2])
        blocking.store(stream, buffers[2], problem.y, table[-1 - rows] + error)

    packing = Packing(nbytes=problem.table.nbytes, build=lambda: pack, operand=0)
    return Entry(name="reversed", build=lambda: run, packing=packing, rank=9)


@pytest.fixture
def lookup(add_plugin, sim):
    def add(**hooks):
        add_plugin("p", contract_version=2, hal_operations=lambda: [LOOKUP], **hooks)
        return hal.operation("p:lookup")

    return add


@pytest.fixture
def operands(sim):
    return sim.tensor([2**60 + 1, 7, -3]), sim.tensor([2, 0, 0], "int32")


def test_any_operand_may_be_packed_and_integers_are_exact(lookup, operands):
    function = lookup(hal_entries=lambda problem: [reversed_table(problem)])
    assert hal.plan(function, *operands).entry == "p:reversed"
    assert function(*operands).numpy().tolist() == [-3, 2**60 + 1, 2**60 + 1]


def test_tuning_draws_valid_indices_and_refuses_an_integer_that_is_off_by_one(
    lookup, operands, monkeypatch
):
    function = lookup(hal_entries=lambda problem: [reversed_table(problem, error=1)])
    monkeypatch.setattr("hal_core.planning.tuning._Trial.time", lambda *args: 1.0)
    with hal.options(tune=True), pytest.warns(hal.HalWarning, match="p:reversed.* is wrong"):
        assert hal.plan(function, *operands).entry == "sim:reference"


def test_the_host_runs_it_only_if_asked(lookup):
    function, table, rows = lookup(), np.int8([5, 6]), np.int64([1, 1, 0])
    with pytest.raises(hal.UnsupportedError, match="host_fallback=True"):
        function(table, rows)
    with hal.options(host_fallback=True), pytest.warns(hal.HalWarning, match="on the host"):
        assert function(table, rows).numpy().tolist() == [6, 6, 5]


def test_the_hooks_of_version_2_need_that_version(add_plugin):
    with pytest.raises(hal.PluginError, match="hal_operations needs contract_version=2"):
        add_plugin("p", hal_operations=lambda: [LOOKUP])


def test_two_operations_cannot_share_a_name(add_plugin):
    add_plugin("p", contract_version=2, hal_operations=lambda: [LOOKUP, LOOKUP])
    with pytest.raises(hal.PluginError, match="its own identifier"):
        hal.operation("p:lookup")


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda x: hal.plan(hal.add, x, x), "kind"),
        (lambda x: hal.plan(hal.max_pool, x, 1), "kind"),
        (lambda x: hal.plan(hal.conv, x, x), "direction"),
    ],
)
def test_an_unknown_kind_is_an_error(sim, call, field):
    problem = call(sim.zeros((1, 1, 3))).problem
    assert isinstance(problem, contract.Problem)
    with pytest.raises(ValueError, match="'divide' is not a valid"):
        problem.with_operands(problem.operands, **{field: "divide"})
