import copy
import math
import pickle
from operator import attrgetter

import pytest

from scaffold import ConfigError, Controller, controllers
from scaffold.controllers import (
    AdaptiveVote,
    Aggregate,
    BeamSearch,
    BestOfN,
    BudgetForcing,
    Cascade,
    DeepConf,
    Judge,
    LeadVote,
    MajorityVote,
    Sample,
    Select,
    SelfConfidence,
    SelfRefine,
    TreeOfThoughts,
)
from scaffold.controllers.base.method import sampling_of
from scaffold.controllers.registry import (
    METHODS,
    build_method,
    needs_reward,
    takes_scorer,
    width_of,
)
from scaffold.controllers.scoring.scorers import ConfidenceOrJudge


def test_every_method_has_a_name():
    public = [getattr(controllers, name) for name in controllers.__all__]
    assert {c for c in public if isinstance(c, type) and issubclass(c, Controller)} == {
        *METHODS.values()
    }


@pytest.mark.parametrize("name", METHODS)
def test_n_and_sampling_reach_every_method(name):
    width = width_of(name)
    method = build_method(name, n=3 if width else 1, sampling={"top_k": 2})
    assert sampling_of(method, {}) == {"top_k": 2}
    assert width is None or attrgetter(width)(method) == 3
    assert method.clone() is method
    assert type(pickle.loads(pickle.dumps(copy.deepcopy(method)))) is METHODS[name]


def test_which_methods_need_a_reward_worker():
    assert {name for name in METHODS if needs_reward(build_method(name))} == {
        "beam", "dvts", "particle-filter", "mcts",
    }  # fmt: skip
    for name in filter(takes_scorer, METHODS):
        assert needs_reward(build_method(name, options={"scorer": "reward"}))
        assert isinstance(build_method(name, options={"scorer": "judge"}).scorer, Judge)
    assert build_method("best-of-n").scorer == ConfidenceOrJudge()


def test_methods_nest_by_name():
    method = build_method("vote", sampling={"top_k": 2}, options={"inner": "beam", "inner.m": 2})
    assert (method.inner.m, method.inner.inner.sampling) == (2, {"top_k": 2})
    assert needs_reward(method)


def test_a_cascade_is_built_from_its_two_roles():
    options = {"inner.worker_tag": "small", "fallback": "lead-vote", "fallback.lead": 2}
    method = build_method("cascade", n=9, sampling={"top_k": 2}, options=options)
    assert (method.inner.n, method.inner.inner.sampling) == (2, {"top_k": 2, "worker_tag": "small"})
    assert (method.fallback.max_n, method.fallback.lead) == (9, 2)
    assert method.fallback.inner.sampling == sampling_of(method, {}) == {"top_k": 2}
    assert needs_reward(build_method("cascade", options={"fallback": "beam"}))


def test_a_verdict_has_sampling_of_its_own():
    method = build_method("select", options={"sampling.top_k": 3, "max_tokens": 5})
    assert (method.sampling, method.inner.sampling) == ({"top_k": 3}, {"max_tokens": 5})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build_method("votes"), "no method 'votes'. The methods are sample, vote"),
        (lambda: build_method("vote", options={"m": 1}), "no option 'm'. Its options are inner, n"),
        (lambda: build_method("sample", options={"tempo": 1}), "tempo"),
        (lambda: build_method("sample", n=2), "n cannot be 2"),
        (lambda: build_method("vote", n=2, options={"n": 3}), "Drop one"),
        (lambda: build_method("vote", options={"fallback.n": 2}), "no option 'fallback.n'"),
        (lambda: build_method("cascade", n=2, options={"fallback": "sample"}), "The fallback"),
        (lambda: build_method("cascade", options={"fallback": "big"}), "no method 'big'"),
        (lambda: Cascade(MajorityVote(), Sample), "fallback is a class"),
        (lambda: Cascade(MajorityVote(), Sample(), confidence=90), "confidence=90"),
        (lambda: MajorityVote(Cascade(Sample(), MajorityVote(n=999)), n=999), "998,001"),
        (lambda: LeadVote(lead=0), "lead=0"),
        (lambda: build_method("select", options={"sampling": 3}), "sampling.max_tokens"),
        (lambda: Select(group=1), "group=1"),
        (lambda: Select(template="Pick one."), "{candidates}"),
        (lambda: Select(tempo=1), "tempo"),
        (lambda: Aggregate(template="Do better."), "{candidates}"),
        (lambda: Aggregate([]), "has 0 inner"),
        (lambda: Aggregate([Sample()] * 3, n=2), "has 3 inner"),
        (lambda: Aggregate([Sample(), "big"]), "inner must be"),
        (lambda: Sample(seed=1), "takes no seed"),
        (lambda: MajorityVote(Sample), "Pass an instance"),
        (lambda: MajorityVote(8), "inner must be"),
        (lambda: MajorityVote(n=0), "n=0"),
        (lambda: MajorityVote(n=True), "n=True"),
        (lambda: MajorityVote(early_stop="no"), "early_stop='no'"),
        (lambda: MajorityVote(extract="last"), "extract='last'"),
        (lambda: AdaptiveVote(threshold=95), "threshold=95"),
        (lambda: DeepConf(keep=0.1), "keep=0.1"),
        (lambda: BestOfN(good_enough=math.nan), "good_enough=nan"),
        (lambda: BestOfN(scorer=SelfConfidence), "Pass an instance"),
        (lambda: BestOfN(scorer=3), "scorer must be"),
        (lambda: BeamSearch(aggregate="mean"), "'last', 'min' or 'product'"),
        (lambda: BeamSearch(separator=""), "separator=''"),
        (
            lambda: BudgetForcing(min_thinking_tokens=9, max_thinking_tokens=8),
            "above max_thinking_tokens",
        ),
        (lambda: Judge("Rate it."), "{response}"),
        (lambda: TreeOfThoughts(propose="Go on."), "{steps}"),
        (lambda: TreeOfThoughts(scorer=SelfConfidence()), "cannot score a thought"),
        (lambda: SelfRefine(revise="Again."), "{feedback}"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
