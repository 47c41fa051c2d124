import json

import pytest

A, B, C = (f'ic2oc4iw8kw3n"{name}"' for name in "abc")
CLEAN = f"# two problems\n--mb=3 --dir=FWD_D,\\\n  BWD_D\n{A} # caf\u00e9\n\n--reset\n{B}\n"


def summary(problems, *keys):
    facts = [{**problem, "mb": problem["x_shape"][0]} for problem in problems]
    return [tuple(problem[key] for key in ("name", *keys)) for problem in facts]


@pytest.fixture(params=["command line", "file"])
def anywhere(request, listed, write):
    """List words that are given on the command line, or in a file."""
    if request.param == "file":
        return lambda *words: listed("--batch", write("words", " ".join(words)))
    return listed


def test_an_option_holds_for_the_problems_after_it(anywhere):
    problems = anywhere(A, "--mb=5", "--dt", "f16", B, "--mb=0", "--dt=", "mb7" + C)
    expected = [("a", 2, "float32"), ("b", 5, "float16"), ("c", 7, "float32")]
    assert summary(problems, "mb", "dtype") == expected


def test_comma_lists_run_every_combination(anywhere):
    problems = anywhere("--dir=FWD_I,bwd_w", "--dt=,bf16:bf16:bf16", A)
    assert summary(problems, "direction", "dtype") == [
        ("a", direction, dtype)
        for direction in ("FWD_I", "BWD_W")
        for dtype in ("float32", "bfloat16")
    ]


def test_reset_restores_all_but_the_stream_kind(anywhere):
    options = "--mb=5", "--dir=BWD_D", "--stag=abx", "--stream-kind=Out_Of_Order", "--match=a.$"
    problems = anywhere(*options, A, B, "--alg=wino", "--reset", C)
    assert summary(problems, "mb", "direction", "layout", "stream_kind") == [
        ("a", 5, "BWD_D", "channels_first", "out_of_order"),
        ("c", 2, "FWD_B", "channels_last", "out_of_order"),
    ]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("right(-1)", ["right(-1)"]),
        (r"one\|two", ["one", "two+"]),
        ("two+", ["two+"]),
        (r'n"[[:alpha:]]\{3\}"', ["one"]),
        ("ic3.*kw1", ["two+"]),
        ("one|two", []),
        ("[(|]", ["right(-1)"]),
    ],
)
def test_match_is_a_posix_basic_expression(anywhere, pattern, names):
    problems = 'ic2oc2iw4kw1n"one"', 'ic3oc2iw4kw1n"two+"', 'ic2oc2iw4kw1n"right(-1)"'
    assert [problem["name"] for problem in anywhere(f"--match={pattern}", *problems)] == names


def test_options_after_the_last_problem_of_a_command_line_apply_to_all(listed, refusal):
    assert summary(listed(A, B, "--mb", "8"), "mb") == [("a", 8), ("b", 8)]
    assert {problem["x_shape"][0] for problem in listed("--mb=4")} == {4}
    assert "'--mb=8': it follows the last problem" in refusal("--mb=1", A, "--mb=8")


def test_options_flow_into_and_out_of_nested_files_found_beside_their_includer(listed, write):
    write("sets/deep/inner", f"{B} --mb=9")
    write("sets/inner", "the wrong file")
    write("sets/deep/middle", "--batch=inner --batch=inner")
    outer = write("sets/outer", f"{A} --batch=deep/middle")
    problems = listed("--mb=4", f"--batch={outer}", C)
    assert summary(problems, "mb") == [("a", 4), ("b", 4), ("b", 9), ("c", 9)]


def test_backslashes_join_tokens_and_a_hash_inside_one_is_text(listed, write):
    file = write("joined", '--mb=1, \\\n 2,\\ # why\n3\nic2oc4 \\ iw8kw3n"a#b"')
    assert summary(listed("--batch", file), "mb") == [("a#b", 1), ("a#b", 2), ("a#b", 3)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("--reset", "\ufeff--reset").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(" ", "\u00a0").encode(),
        CLEAN.replace("\n", " \n\n\n").rstrip().encode(),
    ],
    ids=["clean", "bom", "joined", "utf16", "cp1252", "crlf", "cr", "tabs", "nbsp", "blank lines"],
)
def test_a_file_reads_the_same_however_it_was_saved(listed, write, content):
    problems = listed("--batch", write("saved", content))
    expected = [("a", 3, "FWD_D"), ("a", 3, "BWD_D"), ("b", 2, "FWD_B")]
    assert summary(problems, "mb", "direction") == expected


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        ("ic2oc4iw8kw3xy", "starts with no key"),
        ("--mbb=2", "Did you mean --mb?"),
        ("--attr-post-op=relu", "Did you mean --attr-post-ops?"),
        ("--mb=two", "no batch size"),
        ("--mb=-1", "no batch size"),
        ("--mb", "needs a value"),
        ("--dir=FWD", "use FWD_B, FWD_D"),
        ("--dt=f33", "use f16, bf16, f32, f64"),
        ("--dt=f32:f32", "src:wei:dst"),
        ("--stream-kind=fast", "use def, in_order or out_of_order"),
        ("--match=[a", "no POSIX basic regular expression"),
        ("--check", "belongs on the command line"),
        ("--batch=absent", "no such file"),
        ("--batch=.", "cannot read"),
        ("--batch=", "needs a file"),
    ],
)
def test_a_bad_token_is_named_with_its_file_and_line(refusal, write, token, cause):
    inner = write("inner", f"# fine\r\n{A}\r\n\r\n  {token}\r\n{B}")
    line = refusal("--batch", write("outer", "--batch=inner"))
    assert f"{inner}:4: {token!r}" in line
    assert cause in line


def test_an_include_cycle_is_refused_even_through_a_link(refusal, write):
    first, second = write("first", f"{A}\n--batch=second"), write("second", "--batch=link")
    first.with_name("link").symlink_to(first)
    assert f"cycle: {first} -> {second} -> " in refusal("--batch", first)


def test_an_endless_chain_of_includes_is_refused(refusal, write):
    files = [write(f"file{number}", f"--batch=file{number + 1}") for number in range(70)]
    assert "nested more than 64 deep" in refusal("--batch", files[0])


def test_a_file_that_is_not_a_batch_is_refused(refusal, write):
    assert "is not text" in refusal("--batch", write("binary", b"\x7fELF\0\0"))
    assert "nothing to run" in refusal("--batch", write("empty", "# only this\n"))
    assert "write --batch=" in refusal(write("shapes", A))
    assert "No problem matches" in refusal("--match=zebra", A)


def test_skipped_problems_are_counted_with_the_options_to_blame(bench):
    words = "--mode=P", "--alg=direct", "--attr-post-ops=,relu,sum", "--dt=f32,u8:s8:bf16", A, B
    done = bench("--list", "--json", *words)
    assert summary(json.loads(done.out), "dtype") == [("a", "float32"), ("b", "float32")]
    assert (
        "Skipped 10 problems for unsupported values of: --attr-post-ops (8), --dt (6)" in done.err
    )
    assert "only steer benchdnn: --mode" in done.err
    assert "Skipped 10 problems" in bench("--list", *words).out


def test_onednns_smoke_file_gives_the_counts_worked_out_from_its_text(benchdnn, bench):
    # Of 18 2-D shapes: 2 forward, 4 backward and 1 f16 variants run; 2 + 1 + 2 + 2 are skipped.
    done = bench("--list", "--json", "--batch", benchdnn / "test_conv_smoke")
    assert len(json.loads(done.out)) == 18 * 7
    assert f"Skipped {18 * 7} problems" in done.err


def test_a_name_cannot_send_control_codes_to_the_terminal(bench):
    assert "\\x1b[2J" in bench("--list", "ic2oc4iw8kw3n\x1b[2J").out


def test_help_shows_both_kinds_of_option(bench):
    done = bench("--help")
    assert done.status == 0
    assert all(option in done.out for option in ("--device", "--check", "--mb", "--batch"))
