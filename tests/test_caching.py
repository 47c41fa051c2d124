"""What is remembered, in memory and on disk, stays within bounds and survives a poor machine."""

import json
import operator
import pickle

import pytest

from hal_core.cli.main import main
from hal_core.contract import BoundedCache, cache_directory, cached_code, write_cache_file

STORES = {
    "put": BoundedCache.put,
    "item": operator.setitem,
    "setdefault": BoundedCache.setdefault,
    "update": lambda cache, key, value: cache.update([(key, value)]),
    "keywords": lambda cache, key, value: cache.update(**{key: value}),
    "or": lambda cache, key, value: operator.ior(cache, {key: value}),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_a_bounded_cache_keeps_the_newest_however_it_is_filled(store):
    cache = BoundedCache(2)
    for value, key in enumerate("abcde"):
        store(cache, key, value)
    assert cache == {"d": 3, "e": 4}
    dict.update(cache, f=5, g=6)  # As an interrupt between a store and its eviction leaves it.
    store(cache, "h", 7)
    assert cache == {"g": 6, "h": 7}


def test_a_bounded_cache_is_otherwise_a_plain_dict():
    cache = BoundedCache(2)
    cache |= {"a": 1, "b": 2, "c": 3}
    assert (cache.setdefault("b", 9), cache.setdefault("d")) == (2, None)
    twin = pickle.loads(pickle.dumps(cache))
    assert (twin, twin.capacity) == ({"c": 3, "d": None}, 2)
    assert (BoundedCache.get, BoundedCache.__getitem__) == (dict.get, dict.__getitem__)


HOMELESS = """
import os, pwd, warnings
for name in ("HOME", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


@pytest.mark.parametrize("setting", ["", "~/cache"])
def test_without_a_home_there_is_one_warning_and_no_disk_cache(python, setting):
    program = """
from hal_core.contract import cached_code
x, w = np.ones((1, 16, 8, 8), "f"), np.ones((16, 16, 3, 3), "f")
with warnings.catch_warnings(record=True) as seen, hal.options(tune=True):
    warnings.simplefilter("always")
    assert (hal.conv(x, w).numpy().round() == 144).all()
    assert cached_code("other", 1, lambda: b"code") == b"code"
assert "earlier tuning" in hal.plan(hal.conv, x, w).reason
print(*(warning.message for warning in seen), sep="\\n")
"""
    (warning,) = python(HOMELESS + program, HAL_CACHE_DIR=setting).stdout.splitlines()
    assert "no home" in warning and "HAL_CACHE_DIR" in warning


def test_without_a_home_the_commands_say_that_there_is_no_cache(python):
    program = """
import contextlib, io, json
from hal_core.cli.main import main
def output(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(words) == 0
    return text.getvalue()
for words in (["cache"], ["cache", "--clear"], ["doctor"]):
    assert "no home" in output(*words)
    report = json.loads(output(*words, "--json"))
    assert report["cache_directory" if "doctor" in words else "directory"] is None
assert "~/neuware" in output("doctor")
"""
    python(HOMELESS + program, HAL_CACHE_DIR="", NEUWARE_HOME="~/neuware")


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    """Count the files that `hal cache` finds, in a cache folder that starts empty."""
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))

    def count():
        capsys.readouterr()
        assert main(["cache", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["files"]

    return count


@pytest.mark.parametrize("room", [0, 20])
def test_a_full_disk_at_the_first_write_hides_no_later_file(listed, python, tmp_path, room):
    python(f"""
        import resource
        from hal_core.contract import cached_code
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        assert cached_code("some", 1, lambda: b"code") == b"code"
    """)
    assert list((tmp_path / "some").iterdir()) == []
    cached_code("some", 1, lambda: b"code")
    assert listed() == 1


@pytest.mark.parametrize("kept", [0, 20, 43, 60])
def test_a_folder_with_a_cut_tag_is_listed_cleared_and_mended(listed, tmp_path, kept):
    cached_code("some", 1, lambda: b"code")
    tag, theirs = tmp_path / "some" / "CACHEDIR.TAG", tmp_path / "theirs"
    tag.write_bytes(tag.read_bytes()[:kept])
    theirs.mkdir()  # Other programs' tags start as ours does.
    (theirs / tag.name).write_bytes(tag.read_bytes())
    (theirs / "notes.json").touch()
    assert listed() == 1
    assert main(["cache", "--clear"]) == 0
    assert list(tag.parent.iterdir()) == [tag]
    assert (theirs / "notes.json").exists()
    write_cache_file(cache_directory("some") / "any name", b"", most_files=9)
    assert listed() == 1
