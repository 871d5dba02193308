"""The demo task: generated arithmetic word problems in plain English, with worked solutions."""

from .splits import DEFAULT_OPERATIONS, SPLITS, Problem, final_answer, problem_stream, problems

__all__ = ["DEFAULT_OPERATIONS", "SPLITS", "Problem", "final_answer", "problem_stream", "problems"]
