"""All that a diagnosis can find, and the words for it. A diagnosis gives only the facts."""

import re
from enum import Enum
from typing import Any


class Kind(Enum):
    """Each value is its sentence. A field in braces is one of the finding's facts."""

    # Sentences that come with an exercise, or from comparing two results
    SLIP = "{slip}"
    CLUE = "{clue}"
    NOT_COMPARABLE = "{problem}"
    THROWN_AWAY = (
        "Line {line} makes something new and throws it away. Arrays and contexts never change, so "
        "give the result a name."
    )
    # Which results are wrong
    SOME_RIGHT = "{right} {right_are} right, and {wrong} {wrong_are} not."
    SOME_ENTRIES = "In {name}, only {entries} {entries_are} wrong."
    WRONG_SLOPE = (
        "So look for what hides a value from jax.grad, such as stop_gradient or a rounding."
    )
    NAN_SLOPE = (
        "So look for a root or a log of 0, or an exp that overflows. Under jax.grad they do harm "
        "even in the branch that jnp.where does not take."
    )
    # How a result relates to the right one
    OTHER_SHAPE = "{name} has the shape {yours}, and should have {right}."
    TRANSPOSED = "Its numbers are right, but it is transposed."
    RESHAPED = "Its numbers are right, and only need another shape."
    NOT_REDUCED = "The {verb} over its {axes} would be right, and is missing."
    REDUCED = "It is the right one's {verb} over the {axes}, which should stay."
    NOT_FINITE = "{name} holds {value}."
    ZEROS = "{name} is all zeros."
    NEARLY = (
        "{name} is off by only {error:.1g} of its size, but that is more than rounding. Look for "
        "an approximation, a clip, or a constant that is not exact."
    )
    SIGN = "{name} is right but for its sign."
    MULTIPLE = "{name} is {factor:.4g} times the right one."
    FRACTION = "{name} is {sign}1/{divisor:.4g} of the right one."
    MEANING = "Here {number:.4g} is {meaning}."
    OFFSET = "{name} is the right one plus {offset:.4g}, in every entry."
    SWAPPED = "{name} is transposed: swap {one} and {other}."
    SHIFTED = "{name} is shifted: its values come one place {when} along {axis}."
    REORDERED = "{name} has the right numbers in another order: look at reshapes and indices."
    JUST_ANOTHER = "{name} is just {other}."
    PLUS_ANOTHER = "{name} is the right one {sign} {amount}."
    LACKS_A_FACTOR = "{name} would be right if it were multiplied by {other}."
    TIMES_ANOTHER = "{name} is the right one times {other}."
    ROW_FACTOR = (
        "{name} is the right one times a number that is the same all along {axis}: look at what "
        "you multiply or divide by."
    )
    ROW_OFFSET = (
        "{name} is the right one plus a number that is the same all along {axis}: look at the "
        "sums and means over that axis."
    )
    SHOULD_BE_ZERO = "{name} is right, except that some entries are not 0 which should be."
    SHOULD_NOT_BE_ZERO = "{name} is right, except that some entries are 0 which should not be."
    ONLY_AT = "{name} is {verdict} only at {noun} {places}, among 0 to {last}."
    # What a result depends on
    UNUSED = "{name} does not change with {inputs}, and it should."
    NEEDLESS = "{name} changes with {inputs}, which the right one does not use."
    MIXES = (
        "{name} at {noun} {seen} changes with {other} at {noun} {changed}, and it should not: "
        "look at which {noun}s are summed or hidden."
    )
    DOES_NOT_MIX = (
        "{name} at {noun} {seen} does not change with {other} at {noun} {changed}, and it should: "
        "look at which {noun}s are summed or hidden."
    )
    # Where it goes wrong
    OVERFLOW = "At {place}, {operation} overflows to inf: it gets {largest:.4g}."
    LOG_OF_ZERO = "At {place}, it takes the log of 0, which is -inf."
    NAN_OF_TWO = "A NaN is made at {place}, as {left:.3g} {sign} {right:.3g}."
    NAN_OF_ONE = "A NaN is made at {place}, as the {operation} of {least:.3g}."
    NAN_OF_A_SUM = "A NaN is made at {place}, as a sum over an array that holds -inf."
    WHOLE_ROW_HIDDEN = "So a whole row is -inf there, its largest entry too."
    UNDERFLOW = (
        "If that is a softmax, all of a row's exps have rounded to 0. Subtract each row's own "
        "largest entry, and do so after any mask."
    )
    TERM_MISSING = "In {name}, {term} is missing."
    RIGHT_STEPS = "Your code has the right values for {steps}."
    LATER = "So the mistake lies after that."
    THERE = "Look there, and at the step after it."
    STEP_MISSING = "No value in your code matches {step}: look there first."


class Finding:
    """One thing that was measured. Code goes by its kind and its facts, and never by its words."""

    def __init__(self, kind: Kind, **facts: Any) -> None:
        self.kind, self.facts = kind, facts

    @property
    def has_numbers(self) -> bool:
        """They are those of this case, so an example from a smaller one would not fit them."""
        facts = (value for name, value in self.facts.items() if name != "line")
        return any(isinstance(value, int | float) for value in facts)


def _listed(names: list[str]) -> str:
    names = names if len(names) < 6 else [*names[:4], f"{len(names) - 4} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def in_words(finding: Finding) -> str:
    """A fact that is a list becomes "a, b and c", and brings NAME_are: "is" or "are"."""
    facts = dict(finding.facts)
    for name, value in finding.facts.items():
        if isinstance(value, list):
            facts |= {name: _listed(value), f"{name}_are": "are" if value[1:] else "is"}
    return re.sub("^the ", "The ", finding.kind.value.format(**facts))
