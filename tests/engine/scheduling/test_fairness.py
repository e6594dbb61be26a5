"""A small request beside a large one, counted in steps."""

import pytest

from scaffold import GenerationTask, ParallelProcess, ScaffoldingLlm
from scaffold.workers.engine.scheduling.sequence import Sequence
from tests.engine.scheduling.test_batcher import finish, make, step
from tests.engine.support import greedy_task, run_all, tiny_worker
from tests.models import tiny_model


def add_group(batcher, lengths, group, samples, new, prompt=40):
    sequences = [Sequence(n, [group] * prompt, prompt, group=group) for n in range(samples)]
    for sequence in sequences:
        batcher.add(sequence)
        lengths[sequence] = new
    return sequences


def own_token(sequence):
    return sequence.id


@pytest.mark.parametrize(("size", "pages"), [(8, 999), (64, 24)], ids=["seats", "pages"])
def test_a_small_request_starts_at_once_and_costs_the_vote_little(size, pages):
    def run(beside):
        batcher, lengths = make(pages, size=size), {}
        add_group(batcher, lengths, 1, samples=16, new=64)
        steps = [step(batcher, lengths, own_token) for _ in range(5)]
        small = add_group(batcher, lengths, 2, samples=beside, new=2)
        steps += finish(batcher, lengths, pick=own_token)
        return len(steps), [at - 5 for at, got in enumerate(steps) if set(small) & set(got)]

    (alone, _), (beside, turns) = run(0), run(1)
    assert turns[0] <= 3
    assert turns[-1] < alone / 8
    assert beside <= 1.1 * alone


def test_a_small_vote_gets_half_of_the_seats_of_a_large_one():
    batcher, lengths = make(999, size=8), {}
    add_group(batcher, lengths, 1, samples=100, new=30)
    step(batcher, lengths, own_token)
    add_group(batcher, lengths, 2, samples=10, new=30)
    groups = [[each.group for each in step(batcher, lengths, own_token)] for _ in range(12)]
    assert [each.count(2) for each in groups] == [1, 2, 3, *[4] * 9]


def test_a_stream_of_small_requests_never_takes_a_votes_last_seat():
    batcher, lengths = make(999, size=4), {}
    vote = add_group(batcher, lengths, 1, samples=8, new=10)
    for group in range(2, 100):
        add_group(batcher, lengths, group, samples=1, new=5)
        step(batcher, lengths, own_token)
    assert sum(each.num_output_tokens for each in vote) >= 40


@pytest.mark.parametrize("size", [16, 24, 64])
def test_prompts_with_as_many_samples_take_the_steps_and_rows_of_a_plain_queue(size):
    def rows(*, grouped):
        batcher, lengths = make(999, size=size), {}
        for prompt in range(4):
            for sample in range(16):
                sequence = Sequence(sample, [9] * 48 + [prompt] * 8, 56, group=prompt * grouped)
                batcher.add(sequence)
                lengths[sequence] = 4 + sample % 5
        finish(batcher, lengths, pick=own_token)
        return batcher.forward.rows

    assert rows(grouped=True) == rows(grouped=False)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_the_engine_lets_a_small_request_through_and_changes_no_token(architecture):

    vote = [
        GenerationTask(prompt=[1, 2, 3], max_tokens=10, seed=seed, ignore_eos=True)
        for seed in range(8)
    ]

    def controller(_):
        tasks = [*vote, greedy_task([4, 5], 2)]
        return (yield ParallelProcess(tasks, ordered=False))

    with tiny_worker(tiny_model(architecture), max_batch_size=4) as worker:
        with ScaffoldingLlm(controller, worker) as llm:
            first, *others = llm.generate("").output
        assert len(first.token_ids) == 2
        alone = run_all(worker, vote)
    assert sorted(each.token_ids for each in others) == sorted(each.token_ids for each in alone)
