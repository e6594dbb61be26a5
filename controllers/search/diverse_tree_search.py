"""Diverse verifier tree search, DVTS (Beeching et al. 2024): greedy searches that never mix."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from scaffold import ScaffoldingOutput, Steps, run_parallel
from scaffold.controllers.base.method import Count, Width
from scaffold.controllers.search.tree import ROOT, Search, Tree


@dataclass(frozen=True, kw_only=True)
class DiverseTreeSearch(Search):
    """Grows `n / m` independent subtrees. Each samples `m` steps and keeps the best, to the end."""

    n: Width = 16
    m: Count = 4

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tree = Tree(self, prompt, kwargs)
        width = min(self.m, self.n)
        leaves = yield from run_parallel(tree.climb(ROOT, width) for _ in range(self.n // width))
        return tree.conclude(chain.from_iterable(leaves))
