"""The shipped suite and `hal bench --check`, through the unmodified plugin."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

BENCHDNN = os.environ.get("HAL_TEST_BENCHDNN") or Path(__file__).parents[4] / "shared/data/benchdnn"
SHAPES = Path(BENCHDNN) / "shapes_basic"
# CNNL has no float64, and tensors past 2**31 elements are declined.
LACKING = ("*.float64", "large.sparse.*", "large.dense.*", "memory.host_access")
# Nor is it known to have these. test_primitives.py says which functions it has.
LACKING += ("operations.scatter.*", "operations.prod.int8", "operations.prod.bool")
LACKING += ("primitives.*.uint16", "primitives.*.uint32", "primitives.*.uint64")
# These mix in types, functions or conversions that CNNL lacks, which run on the host.
PARTIAL = {
    "conv.adjoints": "no entry for some calls",
    "elementwise.convert": "only in part",
    "softmax.special_values": "only in part",
    "softmax.wide_sums": "only in part",
    **dict.fromkeys(
        (
            *("primitives.functions.*", "primitives.casts.*", "primitives.near_zero"),
            *("primitives.reductions.uint8", "primitives.indices", "primitives.long"),
            "operations.pad.*",
        ),
        "only in part",
    ),
}


def assert_conforms(hal_command, device, only=(), partial=PARTIAL, **settings):
    patterns = [word for pattern in only for word in ("--only", pattern)]
    ended = hal_command("conformance", device, "--json", *patterns, **settings)
    assert ended.stdout, ended.stderr
    results = json.loads(ended.stdout)["results"]
    wrong = [
        f"{result['name']} is {result['status']}: {result['detail']}"
        for result in results
        if result["status"] == "failed"
        or (
            result["status"] == "unsupported"
            and not any(fnmatch(result["name"], pattern) for pattern in LACKING)
            and not any(
                fnmatch(result["name"], pattern) and result["detail"].startswith(detail)
                for pattern, detail in partial.items()
            )
        )
    ]
    assert results and not wrong, "\n".join(wrong)
    assert ended.returncode == 0


def test_the_second_of_two_mlu590_passes_the_whole_suite(hal_command):
    assert_conforms(hal_command, "mlu:1", CARDS="590,590")


def test_an_mlu370_passes_on_cnnl_2_with_other_enums_in_its_header(hal_command):
    only = ["copies", "events", "elementwise.co*", "elementwise.*.float32", "pool.*.float16"]
    only += ["pool.special_values", "conv.same_padding", "conv.wide_sums", "conv.adjoints"]
    only += ["conv.forward.float16", "softmax.backward.float32", "matmul.float16"]
    partial = PARTIAL | {"conv.wide_sums": "only in part"}  # It has no bfloat16.
    assert_conforms(hal_command, "mlu", only, partial, build="new", CARDS="370")


@pytest.mark.skipif(not SHAPES.exists(), reason=f"needs benchdnn's {SHAPES.name}")
def test_bench_is_right_on_benchdnns_basic_shapes(hal_command):
    options = ["--check", "--json", "--device", "mlu", "--dir=FWD_B,BWD_D,BWD_W"]
    ended = hal_command("bench", *options, "--batch", SHAPES)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    results = json.loads(ended.stdout)["results"]
    assert [result["status"] for result in results] == ["ok"] * (54 * 3)
    assert all(result["entry"].startswith("mlu:cnnl") for result in results)
