import ast
import tomllib
from pathlib import Path

import pytest

import deltaprop as dp


def test_type_checkers_see_the_names_that_exist_at_run_time():
    tree = ast.parse(Path(dp.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert sorted(declared) == dir(dp)
    for name, module in declared.items():
        assert getattr(dp, name) is getattr(__import__(module, fromlist=[name]), name)


def test_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Netwrok"):
        _ = dp.Netwrok


def test_version_is_that_of_the_project(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text("utf-8"))["project"]
    assert dp.__version__ == project["version"]
