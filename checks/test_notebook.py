"""The notebook is made from today's lesson, and runs by itself."""

import re
from copy import deepcopy

import nbformat
import pytest
from processes import PRODUCT, ROOT

from docs.notebook import make

PATH = ROOT / "docs/gpt2.ipynb"


def printed(cell):
    return "".join(output.get("text", "") for output in cell.get("outputs", []))


def assert_teaches(notebook):
    output = "".join(map(printed, notebook.cells))

    def numbers(pattern):
        return [float(number) for number in re.findall(pattern, output)]

    assert numbers(r"loss (\S+), and ln")[0] == pytest.approx(5.549, abs=0.2)
    chain_rule = numbers(r"chain rule: +(\S+)")
    assert chain_rule == pytest.approx(numbers(r"differences: (\S+)"), abs=0.002) and chain_rule[0]
    whole, *_, short = numbers(r"step 550  loss (\S+)")
    val_whole, *_, val_short = numbers(r"validation loss (\S+);")
    assert short < 1 < whole < 2.2 and abs(val_whole - whole) < 0.4
    assert val_short > numbers(r"at best (\S+)")[-1] + 1  # the short text is overfitted
    assert numbers(r"(\d+) million FLOPs")[-1] == pytest.approx(854, rel=0.02)  # by the formula
    assert "shape (4, 64)\nthe same gradient: True" in output
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


def test_the_saved_notebook_is_fresh_and_small_and_has_its_outputs():
    saved = nbformat.read(PATH, 4)
    nbformat.validate(saved)
    sources = [[cell.source for cell in notebook.cells] for notebook in (saved, make.notebook())]
    assert sources[0] == sources[1], "run docs/notebook/make.py"
    assert saved.metadata.accelerator == "TPU"
    assert PATH.stat().st_size < 600_000
    assert_teaches(saved)


def test_it_holds_all_of_part_one():
    part_one = PRODUCT.read_text().split("# ==== PART TWO")[0].split('"""', 2)[2]
    cells = [cell.source for cell in make.notebook().cells if cell.metadata.get("tags")]
    assert "\n".join(cells).split() == part_one.split()


def test_the_picture_names_the_lessons_functions():
    names = re.findall(r'font-weight="bold"[^>]*>(\w+)', (ROOT / "docs/model.svg").read_text())
    assert len(set(names)) == 10 and all(f"def {name}(" in PRODUCT.read_text() for name in names)


def test_it_runs_in_an_empty_folder():
    notebook = nbformat.read(PATH, 4)
    make.execute(notebook)
    assert_teaches(notebook)


def test_each_cell_can_run_twice_and_each_question_has_the_right_answer():
    notebook, cells, answers, brief = make.notebook(), [], [], []
    for cell in notebook.cells:
        if question := re.search(r"(?s)```python\n(.*)```.*summary>\s*`(.*?)`", cell.source):
            cells.append(nbformat.v4.new_code_cell(question[1]))
            answers.append((cells[-1], question[2]))
        elif cell.cell_type == "code":
            first = nbformat.v4.new_code_cell(cell.source)
            if "= train_and_plot(" in cell.source:  # only the second time need it train to the end
                first.source = f"kept, recipe = recipe, replace(recipe, steps=2)\n{cell.source}"
                first.source += "\nrecipe = kept"
                brief.append(first)
            cells += [first, deepcopy(cell)]
    notebook.cells = cells
    make.execute(notebook)
    notebook.cells = [cell for cell in notebook.cells if cell not in brief]
    assert_teaches(notebook)
    assert [printed(cell).strip() for cell, _ in answers] == [answer for _, answer in answers]
    assert len(answers) == 8
