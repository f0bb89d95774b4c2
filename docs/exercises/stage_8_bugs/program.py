"""Makes a program with one fault, from the lesson as it is written today."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent.parent
HEALTHY = """\
    step   1  loss 5.92  grad_norm 3.66  val_loss 5.78
    ...
    step 300  loss 2.21  grad_norm 0.55  val_loss 2.32
    b'ROMEO.\\\\nWhe not ing lane sbeet cand, oith noth edon sild, ...'"""


class Bug(NamedTuple):
    symptom: str  # as a colleague would describe it
    fault: list[str]  # old, new, old, new, ...
    measure: str  # the first hint: what to find out
    commands: list[str]  # the second: what to type in pdb,
    look: str  # and how to read the answers
    cause: str  # the third
    moral: str  # why that fault gave that symptom, and which test would have caught it
    setting: list[str] = []  # edits that are no part of the fault


def _edited(source: str, edits: list[str]) -> str:
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        if source.count(old) != 1:
            raise ValueError(f"the lesson has been edited, and no longer has one {old!r}")
        source = source.replace(old, new)
    return source


def healthy_source() -> str:
    lesson = (_ROOT / "jax_transformer.py").read_text("utf-8")
    run = (_HERE / "short_run.py").read_text("utf-8")
    run = run.replace('"data/shakespeare.txt"', repr(str(_ROOT / "data/shakespeare.txt")))
    part_one = lesson[lesson.index("An array's name ends") : lesson.index("# ==== PART TWO")]
    return f'"""{part_one}{run[run.index("# ==== THE RUN") :]}'


def source(number: int, bug: Bug) -> str:
    header = f"""Bug {number}. A colleague writes:

{textwrap.indent(textwrap.fill(bug.symptom, 92), "    ")}

A healthy run prints about this. A number after the file's name gives another seed.

{HEALTHY}

One fault is to blame. Find it by measuring, with `python -m pdb`, and mend it. The checker calls
the functions of this file, so keep their names and their arguments.

"""
    return f'"""{header}{_edited(healthy_source(), bug.setting + bug.fault)[3:]}'


def number_in(text: str) -> int:
    """Which bug this source is of, or else 0."""
    found = re.search(r"Bug (\d+)\. A colleague", text)
    return int(found[1]) if found else 0
