"""Monte Carlo tree search over steps: UCT (Kocsis and Szepesvari 2006), valued by a scorer."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from scaffold import ScaffoldingOutput, Steps, run_parallel
from scaffold.controllers.base.method import Width
from scaffold.controllers.search.tree import ROOT, Node, Search, Tree
from scaffold.core.contracts.scales import value

Values = dict[int, float]
"""Each node's value from 0 to 1, by its `id`."""


@dataclass
class Arm:
    """A node with its statistics. A new one counts its own score as one visit."""

    node: Node
    visits: list[Node]  # The node whose score each visit backed up.
    pending: int = 0  # Simulations of this round that have passed through it.
    children: list["Arm"] = field(default_factory=list)

    def total(self, values: Values) -> float:
        return sum(values[id(node)] for node in self.visits)

    def visit_counts(self) -> dict[Node, int]:
        """Those of this node and of all below it."""
        arms = [self]
        for arm in arms:
            arms += arm.children
        return {arm.node: len(arm.visits) for arm in arms}


@dataclass(frozen=True, kw_only=True)
class MCTS(Search):
    """Walks down by UCT to a leaf, samples `m` steps there, and backs up the best one's score.

    After `n` such simulations, the most visited line is finished greedily. The best whole answer
    in the tree wins.

    Args:
        leaves: The simulations that run at once. A virtual loss steers them apart.
        exploration: The weight of UCT's bonus. Scores count as values from 0 to 1, on any scale.
    """

    n: Width = 16
    m: Width = 4
    leaves: Width = 4
    exploration: Annotated[float, Field(ge=0)] = 0.5

    @property
    def _width(self) -> int:
        return min(self.leaves, self.n) * self.m

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tree = Tree(self, prompt, kwargs)
        root = Arm(ROOT, [ROOT])
        seen: list[Node] = []
        values: Values = {}
        left = self.n
        while left and not tree.starved:
            paths = self._select(root, min(self.leaves, left), values)
            left -= len(paths)
            for nodes in (yield from run_parallel(self._simulate(tree, path) for path in paths)):
                seen += nodes
            if not seen:
                return tree.conclude([])  # Raises the first error.
            # All anew, since a later score can show that the earlier ones were logits.
            values = {
                id(node): 0.0 if node.is_dead_end else value(*scaled)
                for node, scaled in zip(seen, tree.scaled(seen), strict=True)
            }

        arm = root
        while arm.children:
            arm = max(arm.children, key=lambda child: (len(child.visits), child.total(values)))
        last = [] if arm.node.done else (yield from tree.climb(arm.node, self.m))
        return tree.conclude([*(node for node in seen if node.done), *last], root.visit_counts())

    def _select(self, root: Arm, count: int, values: Values) -> list[list[Arm]]:
        paths: list[list[Arm]] = []
        for _ in range(count):
            path = [root]
            while path[-1].children:
                path.append(self._uct(path[-1], values))
            if path[-1].pending:  # Even a loss did not put it off this leaf.
                break
            for arm in path:
                arm.pending += 1
            paths.append(path)
        return paths

    def _uct(self, parent: Arm, values: Values) -> Arm:
        def bound(arm: Arm) -> float:
            visits = len(arm.visits) + arm.pending  # A pending visit counts as a value of 0.
            mean = arm.total(values) / visits
            bonus = math.sqrt(math.log(len(parent.visits) + parent.pending) / visits)
            return mean + self.exploration * bonus

        return max(parent.children, key=bound)

    def _simulate(self, tree: Tree, path: list[Arm]) -> Steps[list[Node]]:
        leaf = path[-1]
        nodes = [] if leaf.node.done else (yield from tree.extend([leaf.node] * self.m))
        leaf.children = [Arm(node, [node]) for node in tree.best(nodes, self.m)]
        reached = (leaf.children[0] if nodes else leaf).node
        for arm in path:
            arm.pending -= 1
            arm.visits.append(reached)
        return [child.node for child in leaf.children]
