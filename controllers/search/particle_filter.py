"""Particle filtering (Puri et al. 2025): trust the step reward only as far as a lottery does."""

import math
import random
from dataclasses import dataclass
from typing import Any

from scaffold import ScaffoldingOutput, Steps
from scaffold.controllers.base.method import Width
from scaffold.controllers.search.tree import ROOT, Node, Search, Tree
from scaffold.core.contracts.scales import logit


@dataclass(frozen=True, kw_only=True)
class ParticleFilter(Search):
    """Extends `n` particles by a step, and draws them anew by the softmax of their rewards' logits.

    Finished particles stay in the draw, unless they were cut. The search ends when all are
    finished.

    Args:
        logits: Scores that state no scale are logits.
    """

    n: Width = 16
    logits: bool = False

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tree = Tree(self, prompt, kwargs)
        particles = [ROOT] * self.n
        ended: list[Node] = []
        while moved := (yield from tree.extend(p for p in particles if not p.done)):
            ended += [p for p in moved if p.done and not p.is_dead_end]
            particles = [p for p in particles if p.done] + moved
            if all(p.done for p in particles) or tree.starved:
                break
            particles = self._resample(tree, [p for p in particles if not p.is_dead_end])
        has_whole = any(p.done and not p.is_dead_end for p in particles)
        return tree.conclude(particles if has_whole else ended + particles)

    def _resample(self, tree: Tree, particles: list[Node]) -> list[Node]:
        logits = [logit(score, scale) for score, scale in tree.scaled(particles)]
        top = max(logits)
        weights = [1.0 if each == top else math.exp(each - top) for each in logits]
        # Seeded by the samples, so that a seeded rerun or a replayed journal draws the same.
        lottery = random.Random(ascii([particle.draft.raw_text for particle in particles]))
        return lottery.choices(particles, weights, k=self.n)
