import re
from collections import Counter

import pytest

import hal_core as hal
from hal_core.cli.benchmarking.descriptors import format_descriptor, parse_descriptor
from hal_core.cli.benchmarking.networks import NETWORKS


def test_a_descriptor_is_listed_as_hal_conv_takes_it(listed):
    (problem,) = listed('g2mb3_ic4oc6_ih10kh3sh2ph1_iw9kw2dw2_n"net:conv2*3"')
    expected = {
        "name": "net:conv2*3",
        "x_shape": [3, 4, 10, 9],
        "w_shape": [6, 2, 3, 2],
        "y_shape": [3, 6, 5, 6],
        "stride": [2, 1],
        "padding": [[1, 0], [0, 0]],
        "dilation": [1, 3],
        "groups": 2,
    }
    assert {key: problem[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("descriptor", "output", "padding"),
    [
        ("ic3ih224oc64oh112kh7sh2ph3", (112, 112), ((3, 2), (3, 2))),
        ("ic8oc8iw10ow5kw3sw2", (5,), ((0, 1),)),
        ("ic8oc8iw8kw1sw2", (4,), ((0, 0),)),
        ("ic8oc8id9kd3dd1", (5, 5, 5), ((0, 0),) * 3),
        ("ic8oc8iw5ow5kw4", (5,), ((1, 2),)),
        ("ic8oc8iw5ow0kw3", (3,), ((0, 0),)),
        ("ic8oc8iw5iw7kw3", (5,), ((0, 0),)),
        # Division truncates towards zero: -1 / 2 is 0, both for the output and for the padding.
        ("ic8oc8iw2kw3sw2", (1,), ((0, 1),)),
        ("ic8oc8iw8ow4kw1sw2", (4,), ((0, 0),)),
        # With w given, h is not copied to it.
        ("ic8oc8ih8kh2sh2iw8kw2", (4, 7), ((0, 0), (0, 0))),
        ("ic8oc8id0od0sd1pd0_iw4kw1", (4,), ((0, 0),)),
    ],
)
def test_what_is_left_out_is_deduced_as_benchdnn_does(descriptor, output, padding):
    shape, name = parse_descriptor(descriptor)
    assert (shape.y_shape[2:], shape.padding) == (output, padding)
    assert (shape.x_shape[0], shape.groups, name) == (2, 1, None)


@pytest.mark.parametrize(
    ("descriptor", "cause"),
    [
        ("ic3ih8kh3", "oc, the number of channels, is missing"),
        ("_ic3oc4ih8kh3", "'_ic3oc4ih8kh' starts with no key"),
        ("ic3__oc4ih8kh3", "'_oc4ih8kh3' starts with no key"),
        ("ic3oc4ih8kh3zz1", "'zz1' starts with no key"),
        ("IC3OC4IH8KH3", "starts with no key"),
        ("ic3oc4ih8kh", "kh must be followed by a number"),
        ("ic3oc4ih8kh3ph-1", "ph must be followed by a number that is not negative"),
        ("ic3oc4ih8kh3sh0", "sh is 0"),
        ("g0ic3oc4ih8kh3", "g is 0"),
        ("g2ic3oc4ih8kh3", "ic is 3, but must be a multiple of g, 2"),
        ("ic3oc4", "it has no axis"),
        ("ic3oc4id8kd3iw8kw3", "it has the axes d and w"),
        ("ic3oc4ih8", "kh, the size of the kernel, is missing"),
        ("ic3oc4iw2kw5", "the kernel spans 5 on w, but the padded input only 2"),
        ("ic3oc4iw9ow2kw3", "ow is 2, which needs negative padding"),
        ("ic3oc4iw9ow6kw3pw0", "give pw0 with ow7"),
        ("ic3oc4kw1iw" + "9" * 5000, "iw is too large"),
        ("resnet_50", "Did you mean resnet50?"),
        ("", "neither a network"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_descriptor_is_refused_with_its_cause(refusal, descriptor, cause):
    line = refusal("--list", descriptor)
    assert cause in line
    assert descriptor[:30] in line


def test_every_shape_file_parses_to_geometry_that_gives_its_output(benchdnn, listed):
    for file in sorted(benchdnn.glob("shapes_*")):
        problems = listed("--batch", file)
        assert len(problems) == len(re.findall(r"(?m)^\s*[a-z]", file.read_text())), file
        for problem in problems:
            geometry = {key: problem[key] for key in ("stride", "padding", "dilation", "groups")}
            y_shape = hal.conv_output_shape(problem["x_shape"], problem["w_shape"], **geometry)
            assert list(y_shape) == problem["y_shape"], problem
            shape, _ = parse_descriptor(problem["descriptor"])
            assert format_descriptor(shape) == problem["descriptor"]
            assert [list(pair) for pair in shape.padding] == problem["padding"]


def test_the_padding_at_the_end_is_what_the_sweeps_say_in_their_names(benchdnn, listed):
    axes, compared = {"pd-back": -3, "ph-bottom": -2, "pw-right": -1}, 0
    for file in benchdnn.glob("shapes_*_strided_padding"):
        for problem in listed("--batch", file):
            for side, after in re.findall(r"(p[dhw]-[a-z]+)\((-?\d+)\)", problem["name"]):
                assert problem["padding"][axes[side]][1] == max(int(after), 0), problem
                compared += 1
    assert compared > 2000


def test_resnet50_has_the_layers_of_onednns_list(benchdnn, listed):
    def census(problems, count):
        keys = ("x_shape", "w_shape", "y_shape", "stride")
        return Counter(str([p[key] for key in keys]) for p in problems for _ in range(count(p)))

    theirs = listed("--mb=1", "--batch", benchdnn / "shapes_resnet_50_v1_5")
    assert census(listed("resnet50"), lambda problem: problem["count"]) == census(
        theirs, lambda problem: int(problem["name"].partition("*")[2] or 1)
    )


# The published multiply-adds, less the classifier's.
@pytest.mark.parametrize(
    ("network", "layers", "multiply_adds"),
    [("resnet50", 53, 4.087e9), ("mobilenet_v2", 52, 0.2995e9)],
)
def test_a_network_has_its_published_size(listed, network, layers, multiply_adds):
    assert sum(problem["count"] for problem in listed(network)) == layers
    flops = sum(layer.shape.flops for layer in NETWORKS[network]())
    assert flops / 2 == pytest.approx(multiply_adds, rel=1e-3)
