"""The shape of the extras."""

import ast
import re
from pathlib import Path

import gpt2_extras

HOME = Path(gpt2_extras.__file__).parent
LAYERS = ["commands", "run", "model", "text", "system"]
TOP = ["Lesson", "Batch", "Config", "Metrics", "Recipe", "TrainState", "Variables"]


def test_a_folder_imports_only_from_those_below_it():
    assert {path.parent.name for path in HOME.glob("*/__init__.py")} == set(LAYERS)
    for path in HOME.glob("*/*.py"):
        allowed = {*TOP, *LAYERS[LAYERS.index(path.parent.name) + 1 :]}
        assert not re.search(r"(from|import) gpt2_extras", path.read_text("utf-8")), path
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert {name.split(".")[0] for name in names} <= allowed, path
