"""Beam search over steps, against a step reward (Snell et al. 2024)."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from scaffold import ScaffoldingOutput, Steps
from scaffold.controllers.base.method import Count, Width
from scaffold.controllers.search.tree import ROOT, Node, Search, Tree


@dataclass(frozen=True, kw_only=True)
class BeamSearch(Search):
    """Samples `n` steps, keeps the top `n / m` answers so far, and copies them back to `n`.

    An answer that ends leaves the beam, and is ranked with the others at the end.
    """

    n: Width = 16
    m: Count = 4

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tree = Tree(self, prompt, kwargs)
        beams = [ROOT]
        finished: list[Node] = []
        while beams and (children := (yield from tree.extend(islice(cycle(beams), self.n)))):
            finished += [child for child in children if child.done]
            going = [child for child in children if not child.done]
            beams = tree.best(going, self.n // self.m or 1)
        return tree.conclude([*finished, *beams])
