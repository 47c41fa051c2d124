import sys
import tomllib

import pytest

from hal_core.discovery.registry import replace_registry

collect_ignore = ["frozen"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a plugin's source folder discoverable by its own entry points, without pip."""

    def install(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        site = tmp_path / "site"
        metadata = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(
            f"Name: {project['name']}\nVersion: {project['version']}\n"
        )
        points = project["entry-points"]["hal_core"]
        lines = "".join(f"{name} = {target}\n" for name, target in points.items())
        (metadata / "entry_points.txt").write_text(f"[hal_core]\n{lines}")
        monkeypatch.syspath_prepend(site)
        monkeypatch.syspath_prepend(folder)
        packages.extend(target.partition(".")[0] for target in points.values())
        replace_registry(None)

    packages = []
    outer = replace_registry(None)
    yield install
    replace_registry(outer)
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            del sys.modules[name]
