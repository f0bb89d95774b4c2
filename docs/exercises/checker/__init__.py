"""The core of the checker. It knows no exercise: those are in the folders stage_*.

course.py finds them. verdicts.py tries a learner's function on each case, with one of probes.py,
and differences.py compares the results. If it raises, errors.py says why. If it is wrong, that is a
failure.py, and explanation.py asks the diagnoses in turn: slips.py, relations.py, dependence.py and
steps.py, which reads programs.py. Each yields findings, which findings.py puts into words.
"""
