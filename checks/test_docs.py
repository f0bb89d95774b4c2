"""The manual is run as it is written."""

import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from processes import PLAYS, PRODUCT, ROOT, finish, log_of, start

NUMBER = r"-?\d+\.\d*(?:e[-+]\d+)?"


def sections(page):
    """By their titles."""
    parts = (ROOT / page).read_text().split("\n## ")[1:]
    return {part.split("\n")[0]: part for part in parts}


def blocks(page, language, title=None):
    text = sections(page)[title] if title else (ROOT / page).read_text()
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def copy_product(*folders):
    for name in "jax_transformer.py", "tpu_utils.py":
        shutil.copy(ROOT / name, ".")
    for name in folders:
        shutil.copytree(ROOT / name, name)


def run_shell(block):
    """What its commands print. All of them start with `python`."""
    commands = re.split(r"(?m)^python ", block.replace("\\\n", ""))[1:]
    return "".join(finish(start(shlex.split(command)))[0] for command in commands)


def assert_shows(found, shown):
    """`shown` is all of `found`, but for spacing, rounding and what "..." stands for."""
    parts = re.split(rf"(\.\.\.|{NUMBER})", " ".join(shown.split()))
    pattern = ""
    for part in parts:
        if part == "...":
            pattern += ".*?"
        elif re.fullmatch(NUMBER, part):
            pattern += f"({NUMBER})"
        else:
            pattern += r"\s*" + "".join(rf"{re.escape(word)}\s*" for word in part.split())
    match = re.fullmatch(pattern, found, re.DOTALL)
    problem = f"the page shows\n{shown}\nbut the program printed\n{found}"
    assert match, problem
    numbers = re.findall(f"({NUMBER})(% of answers)?", shown)
    for number, (expected, is_share) in zip(match.groups(), numbers, strict=True):
        last_digit = 10.0 ** Decimal(expected).as_tuple().exponent
        slack = 3 if is_share else 1.01 * last_digit  # another CPU's rounding flips a few answers
        assert float(number) == pytest.approx(float(expected), 0.005, slack), problem


def test_a_page_may_not_hide_output_or_show_another_loss():
    assert_shows("a\nb\nloss 2.001\n", "... loss 2.000")
    for found in "loss 2.040", "loss 2.000\nand more", "first\nloss 2.000":
        with pytest.raises(AssertionError):
            assert_shows(found, "loss 2.000")


def replay(transcript):
    """Type a transcript's commands. Gives what the program printed before each prompt."""
    command, *typed = (part.split("\n")[0] for part in transcript.split("(Pdb) "))
    process = start(shlex.split(command)[1:], JAX_NUM_CPU_DEVICES=2)
    return "".join(process.communicate("\n".join(typed) + "\n", timeout=600)).split("(Pdb) ")


@pytest.mark.parametrize(
    "transcript",
    "".join(blocks("docs/pdb.md", "console")).split("$ ")[1:],
    ids=lambda s: s.split("\n")[0],
)
def test_the_pdb_tour(transcript):
    copy_product("data", "gpt2_extras")
    for name, source in zip(["tour.py", "back.py"], blocks("docs/pdb.md", "python"), strict=True):
        Path(name).write_text(source)
    parts, printed = transcript.split("(Pdb) "), replay(transcript)
    assert len(printed) >= len(parts)
    for part, found in zip(parts, printed, strict=False):
        assert "***" not in found
        command, _, shown = part.partition("\n")
        if shown or command.split()[0] in ("p", "c"):
            assert_shows(found, shown)


def test_the_sharding_lesson():
    """The page checks its own results against one device."""
    Path("lesson.py").write_text("\n".join(blocks("docs/sharding.md", "python")))
    output, _ = finish(start("lesson.py", PYTHONPATH=ROOT, JAX_DISABLE_MOST_OPTIMIZATIONS=1))
    shown = "".join(blocks("docs/sharding.md", "text"))
    without_counts = re.compile(r"\{.*\}")  # compilers differ in those
    assert without_counts.sub("", output) == without_counts.sub("", shown)


def test_the_experiments_inside_gpt2():
    Path("page.py").write_text("\n".join(blocks("docs/inside.md", "python")))
    output, _ = finish(start("page.py", PYTHONPATH=ROOT, MPLBACKEND="agg"))
    assert_shows(output, "".join(blocks("docs/inside.md", "text")))
    pictures = [{path.name for path in Path(at).glob("*.png")} for at in (".", ROOT / "docs")]
    assert pictures[0] == pictures[1] - {"scaling.png"} != set()


def test_the_scaling_page_predicts_a_run_keeps_to_its_seconds_and_distrusts_noise():
    def planned(plan, code):
        return re.sub("(?m)^plan = .*", f"plan = {plan}", code)

    setup, runs, cost, fit, picture, large = blocks("docs/scaling.md", "python")
    wide = planned({3e9: [2, 6, 24], 1e10: [2, 10, 36], 2e10: [4, 16, 48]}, cost)
    narrow = planned({3e9: [2, 6, 24], 1e10: [2, 10, 36], 2e10: [14, 16, 18]}, cost)
    hurried = large.replace("seconds, budget = 300,", "seconds, budget = 1,")
    parts = setup, runs, "run = functools.cache(run)", wide, fit, picture, large, hurried
    code = "\n".join([*parts, "print('NARROW')", narrow, fit, large])
    output, _ = finish(start("-c", [code], PYTHONPATH=ROOT, MPLBACKEND="agg"))
    trusted, distrusted = output.split("NARROW")
    predicted, measured, *_ = map(float, re.findall(r"ed loss ([\d.]+)", trusted))
    assert measured == pytest.approx(predicted, rel=0.1) and measured < 2.1
    assert (
        re.findall(r"FLOPs take about (\d+)", trusted)[1] in "01" and Path("scaling.png").exists()
    )
    assert "Do not trust" in distrusted and "2e+10 FLOPs the valley" in distrusted
    assert "measured" not in distrusted and "Do not trust" not in trusted


@pytest.mark.parametrize("title", sections("docs/projects.md"))
def test_the_projects(title):
    page = "docs/projects.md"
    copy_product(*[] if "only the two files" in sections(page)[title] else ["data", "gpt2_extras"])
    output = finish(start("-c", blocks(page, "python", title)))[0]
    output += "".join(map(run_shell, blocks(page, "sh", title)))
    assert_shows(output, *blocks(page, "text", title))
    if "at least 99%" in sections(page)[title]:
        assert float(re.findall(r"([\d.]+)% of answers", output)[-1]) >= 99


def test_the_recipes_of_post_training():
    page = "docs/post-training.md"
    copy_product("data", "gpt2_extras")
    before, after = blocks(page, "sh")
    run_shell(before)
    output = finish(start("-c", ["\n".join(blocks(page, "python"))]))[0]
    text, teacher = map(float, re.findall(r"val_loss (\S+)", output))
    *exact, sampled = blocks(page, "text")
    assert_shows(output, "".join(exact) + re.sub(f"{NUMBER}|'.*'", "...", sampled))
    rewards = re.findall(r"reward (\S+) -> (\S+), KL (.*)", output)  # sampling makes these vary
    (first, free, far), (_, held, near) = np.float64(rewards)
    assert teacher < text and first + 0.1 < held < free and near < far / 2
    assert "The concert was " in run_shell(after)


def test_part_one_alone_trains_once_and_samples_from_several_prompts():
    shutil.copytree(ROOT / "data", "data")  # with no tpu_utils.py and no extras
    part_one = PRODUCT.read_text().split("PART TWO")[0]
    Path("pasted.py").write_text(f"{part_one}\n{blocks('README.md', 'python', 'Part one')[0]}")
    output, _ = finish(start("pasted.py", PYTHONPATH=""))
    (shown,) = blocks("README.md", "text", "Part one")
    assert_shows(output, re.sub(r"(?m)^b.(.{6}).*", r"... \1 ...", shown))  # samples vary
    words, known = (re.findall("[a-z]+", text) for text in (output.split("loss")[-1], PLAYS))
    assert sum(word in known for word in words) > len(words) / 3 > 5


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], ids=str)
def test_no_command_carries_a_comment(page):
    """In zsh, the shell of a Mac, a pasted comment becomes arguments."""
    commands = "".join(blocks(page, "(?:sh|powershell)")).splitlines()
    commands += re.findall(r"(?m)^\$ .*", "".join(blocks(page, "console")))
    assert not [command for command in commands if re.search(r"(^|\s)#", command)]


def test_the_per_token_table():
    Path("cat.txt").write_text("The cat sat on the mat.")
    copy_product("gpt2_extras")
    command, _, shown = blocks("docs/scores.md", "console")[0].split("$ ")[2].partition("\n")
    assert_shows(run_shell(command), shown)


def test_the_readmes_excerpt_and_the_references_loop():
    (_, excerpt), (snippet,) = blocks("README.md", "python"), blocks("docs/reference.md", "python")
    assert excerpt in PRODUCT.read_text()
    output, _ = finish(start("-c", [snippet], PYTHONPATH=ROOT))
    assert output.splitlines()[-1] == snippet.split("# prints: ")[1].strip()


def test_quick_reaches_the_readmes_loss_and_a_logger_gets_each_line(capsys):
    copy_product("data", "gpt2_extras")
    (snippet,) = blocks("docs/editing.md", "python", "Sending the log elsewhere")
    exec(snippet, {})
    log = log_of("runs/logged")
    sent = [f"{entry['step']} {entry['loss']} {entry.get('val_loss')}" for entry in log]
    assert capsys.readouterr().out.splitlines() == sent and len(sent) > 10
    promised = re.search(r"quick` reaches (\d\.\d+)", (ROOT / "README.md").read_text())[1]
    assert log[-1]["val_loss"] == pytest.approx(float(promised), abs=0.02)


def recipe(title):
    """The text of a section of editing.md, and the output of its commands."""
    copy_product("data", "gpt2_extras", "docs")
    text = (ROOT / "docs/editing.md").read_text().split(f"### {title}\n")[1].split("\n##")[0]
    return text, run_shell(re.search(r"(?s)```sh\n(.*?)```", text)[1])


def test_an_average_of_the_weights_is_saved_scored_and_sampled():
    text, _ = recipe("An average of the weights")
    output, _ = finish(start("-c", re.findall(r"(?s)```python\n(.*?)```", text)))
    last, average = map(float, output.split()[:2])
    assert 0 < abs(last - average) < 0.02 and average < 2 and len(output) > 40
    assert "ROMEO." in run_shell("python jax_transformer.py sample runs/average --prompt ROMEO.")


def test_filling_in_masked_tokens_reaches_the_pages_loss():
    text, _ = recipe("Filling in masked tokens")
    promised = float(re.search(r"is about (\d\.\d+)", " ".join(text.split()))[1])
    assert log_of("runs/masked")[-1]["val_loss"] == pytest.approx(promised, abs=0.15)


def test_every_link_between_the_pages_leads_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/**/*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], page


@pytest.mark.parametrize("command", ["train", "sample", "eval", "compare"])
def test_help_has_an_example_and_the_reference_has_every_flag(command):
    output, _ = finish(start(PRODUCT, command, "--help"))
    assert "sample gpt2" in output
    reference = (ROOT / "docs/reference.md").read_text()
    documented = set(re.findall(r"`(--[a-z][\w-]+)", reference))
    assert set(re.findall(r"--[a-z][\w-]+", output)) <= documented
