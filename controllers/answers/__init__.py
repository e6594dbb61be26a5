"""Find the final answer in a model's text, and tell whether two answers are the same.

Start at `extract.py` for reading, at `same.py` for comparing, and at `index.py` for finding an
answer among many.
"""

from scaffold.controllers.answers.extract import extract_answer
from scaffold.controllers.answers.kinds import kind_of
from scaffold.controllers.answers.same import same_answer

__all__ = ["extract_answer", "kind_of", "same_answer"]
