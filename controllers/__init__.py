"""The reasoning methods. Each is one short file, and so also an example."""

from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.scoring.judge import Judge
from scaffold.controllers.scoring.scorers import SelfConfidence
from scaffold.controllers.search.beam_search import BeamSearch
from scaffold.controllers.search.diverse_tree_search import DiverseTreeSearch
from scaffold.controllers.search.mcts import MCTS
from scaffold.controllers.search.particle_filter import ParticleFilter
from scaffold.controllers.search.tree_of_thoughts import TreeOfThoughts
from scaffold.controllers.sequential.budget_forcing import BudgetForcing
from scaffold.controllers.sequential.cascade import Cascade
from scaffold.controllers.sequential.dynasor import Dynasor
from scaffold.controllers.sequential.self_refine import SelfRefine
from scaffold.controllers.sequential.tool_use import ToolUse
from scaffold.controllers.voting.adaptive_vote import AdaptiveVote
from scaffold.controllers.voting.aggregate import Aggregate
from scaffold.controllers.voting.best_of_n import BestOfN
from scaffold.controllers.voting.deepconf import DeepConf
from scaffold.controllers.voting.lead_vote import LeadVote
from scaffold.controllers.voting.majority_vote import MajorityVote
from scaffold.controllers.voting.select import Select

__all__ = [
    "MCTS",
    "AdaptiveVote",
    "Aggregate",
    "BeamSearch",
    "BestOfN",
    "BudgetForcing",
    "Cascade",
    "DeepConf",
    "DiverseTreeSearch",
    "Dynasor",
    "Judge",
    "LeadVote",
    "MajorityVote",
    "ParticleFilter",
    "Sample",
    "Select",
    "SelfConfidence",
    "SelfRefine",
    "ToolUse",
    "TreeOfThoughts",
    "extract_answer",
    "same_answer",
]
