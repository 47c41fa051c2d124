import dataclasses
import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hal_core import contract
from hal_core.contract import hookspecs, reference
from hal_core.discovery.loading import HOOK_NAMES

CHECKOUT = Path(__file__).parents[2]
HOOKS_PAGE = (CHECKOUT / "docs" / "hooks.md").read_text()
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
# A block with more on its first line, such as title="fragment", cannot run by itself.
BLOCK = re.compile(r"^```python *\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program(page):
    """Return a page's Python blocks at their own line numbers."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.parametrize("page", [p for p in PAGES if program(p)], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    code = program(page)
    for extra in re.findall(r"^(?:import|from) .*?\b(torch|onnx|ray)\b", code, re.MULTILINE):
        if importlib.util.find_spec(extra) is None and os.environ.get("HAL_REQUIRE_EXTRAS") != "1":
            pytest.skip(f"{page.name} needs the {extra} extra")
    script = tmp_path / f"{page.stem.replace('-', '_')}_md.py"
    script.write_text(code)
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_hook_has_a_docstring_and_a_section_with_its_arguments():
    hooks = {name: getattr(hookspecs, name) for name in HOOK_NAMES}
    assert [name for name, hook in hooks.items() if not hook.__doc__] == []
    headings = {
        f"{name}({', '.join(inspect.signature(hook).parameters)})" for name, hook in hooks.items()
    }
    assert set(re.findall(r"^### `(.*)`\n\n\w", HOOKS_PAGE, re.MULTILINE)) == headings


def test_every_name_field_and_method_of_the_contract_is_in_the_reference():
    missing = [name for name in contract.__all__ if not re.search(f"`@?{name}`", HOOKS_PAGE)]
    for name in contract.__all__:
        value = getattr(contract, name)
        if dataclasses.is_dataclass(value):
            members = {field.name for field in dataclasses.fields(value)}
            members -= {"options"} if issubclass(value, contract.Problem) else set()
        elif inspect.isabstract(value):
            members = {member for member in vars(value) if not member.startswith("_")}
        else:
            continue
        rows = "".join(re.findall(rf"^\| `{name}` \|.*", HOOKS_PAGE, re.MULTILINE))
        missing += [f"{name}.{member}" for member in members if f"`{member}`" not in rows]
    assert missing == []


def test_the_documented_tolerances_are_the_real_ones():
    page = (CHECKOUT / "docs" / "conformance.md").read_text()
    rows = re.findall(r"^\| (b?float\d+) \| ([\de-]+)", page, re.MULTILINE)
    assert {name: float(value) for name, value in rows} == reference.TOLERANCE
