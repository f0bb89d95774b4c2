"""Make docs/gpt2.ipynb from part one of the lesson and cells.py, and run it for its outputs:

    python docs/notebook/make.py

It needs matplotlib, nbclient and ipykernel.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

DOCS = Path(__file__).resolve().parent.parent


def _uncommented(comments: str) -> str:
    return re.sub(r"(?m)^# ?", "", comments)


def _question(body: str) -> NotebookNode:
    code, _, answer = body.partition("\n# prints: ")
    printed, _, reason = answer.partition("\n")
    question = f"**What will this print?**\n\n```python\n{code}\n```"
    folded = f"<details><summary>Answer</summary>\n\n`{printed}`\n\n{_uncommented(reason)}"
    return new_markdown_cell(f"{question}\n\n{folded}\n\n</details>")


def _picture() -> NotebookNode:
    """As the output of a cell, since not every notebook viewer shows an SVG in Markdown."""
    svg = " ".join((DOCS / "model.svg").read_text("utf-8").split())
    code = f"# @title A picture of the model\nfrom IPython.display import SVG\n\nSVG({svg!r})"
    return new_code_cell(code, metadata={"cellView": "form", "jupyter": {"source_hidden": True}})


def _cells() -> Iterator[NotebookNode]:
    lesson = (DOCS.parent / "jax_transformer.py").read_text("utf-8")
    lesson = lesson[lesson.index("\nimport ") :]  # the text before it is about the file
    source = (DOCS / "notebook/cells.py").read_text("utf-8")
    for part in source.split("\n# %%")[1:]:
        heading, _, body = part.partition("\n")
        kind, _, last_line = heading.strip().partition(" ")
        if kind == "lesson":
            end = lesson.index(f"\n{last_line}")
            yield new_code_cell(lesson[:end].strip(), metadata={"tags": ["lesson"]})
            lesson = lesson[end + 1 :]
        elif kind == "text":
            yield new_markdown_cell(_uncommented(body).strip())
        elif kind == "question":
            yield _question(body.strip())
        elif kind == "picture":
            yield _picture()
        else:
            yield new_code_cell(body.strip())


def notebook() -> NotebookNode:
    """With no outputs yet."""
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = list(_cells())
    for number, cell in enumerate(cells):
        cell.id = str(number)  # random ones would change with every run
    on_colab = {"accelerator": "TPU", "colab": {"gpuType": "V5E1"}}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel, **on_colab})


def execute(notebook: NotebookNode) -> None:
    """In a real kernel, in an empty folder."""
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)


if __name__ == "__main__":
    made = notebook()
    execute(made)
    nbformat.write(made, DOCS / "gpt2.ipynb")
