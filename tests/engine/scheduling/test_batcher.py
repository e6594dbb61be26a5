"""Admission, the prefix tree and the plan, against a pool of plain Python values."""

import random

import pytest

from scaffold.workers.engine.model.plan import Planner, Tile, make_plan
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.prefix_tree import DISCARD_SLOT, PAGE
from scaffold.workers.engine.scheduling.sequence import Sequence


class Model:
    """A slot holds its token, and a row's "logits" are the text that the plan lets it see."""

    def __init__(self, window=0):
        self.window = window
        self.planner = Planner(window)
        self.pool = {}
        self.rows = []

    def __call__(self, batch):
        assert batch.tokens
        self.rows.append(len(batch.tokens))
        batch.tokens[: len(batch.fed or ())] = batch.fed or ()
        self.pool |= dict(zip(batch.slot_mapping, batch.tokens, strict=True))
        self.pool.pop(DISCARD_SLOT, None)
        self.plan = plan = self.planner.plan(batch, Tile(rows=5, keys=20))
        seen_by_part = []
        for first_part, parts, first_key, keys, position in plan.blocks.tolist():
            assert first_part == len(seen_by_part)
            stored = [self.pool[slot] for slot in plan.keys[first_key : first_key + keys]]
            for row in plan.rows[first_part : first_part + parts]:
                limit = self.window or 10**9
                visible = range(batch.positions[row] - limit + 1, batch.positions[row] + 1)
                seen_by_part.append([p for p in enumerate(stored, position) if p[0] in visible])
        texts = []
        for row in batch.outputs:
            parts = plan.parts[plan.bounds[row] : plan.bounds[row + 1]]
            texts.append([token for _, token in sorted(p for i in parts for p in seen_by_part[i])])
        return texts


def make(pages=64, batching="continuous", size=8, chunk=512, window=0):
    return Batcher(Model(window), pages, Admission(batching, size, chunk))


def add(batcher, tokens, group=0):
    sequence = Sequence(0, list(tokens), len(tokens), group=group)
    batcher.add(sequence)
    return sequence


def step(batcher, lengths, pick=lambda sequence: 0):
    """Run one step, check what each row saw, and return the sequences that got a token."""
    texts, reads = batcher.step()
    for sequence, row in reads:
        assert (
            texts[row]
            == sequence.tokens[: sequence.first_logit_position + 1][-batcher.forward.window :]
        )
        sequence.num_output_tokens += 1
        if sequence.num_output_tokens == lengths[sequence]:
            batcher.remove(sequence)
        elif sequence.first_logit_position == len(sequence.tokens):
            sequence.tokens.append(pick(sequence))
    return [sequence for sequence, _ in reads]


def finish(batcher, lengths, **options):
    steps = []
    while any(batcher.occupancy()):
        steps.append(step(batcher, lengths, **options))
    return steps


@pytest.mark.parametrize("seed", range(40))
def test_every_row_sees_its_own_text_whatever_is_cancelled_or_preempted(seed):
    rng = random.Random(seed)
    batcher = make(
        pages=rng.choice([6, 9, 200]),
        batching=rng.choice(["continuous", "continuous", "static", "none"]),
        chunk=rng.choice([3, 17, 512]),
        window=rng.choice([0, 0, 7, 30]),
    )
    lengths, texts = {}, [[0]]
    for _ in range(120):
        if rng.random() < 0.4:
            stem = rng.choice(texts)[: rng.randint(1, 60)]
            text = stem + rng.choices(range(3), k=rng.choice([0, 1, 15]))
            sequence = add(batcher, text, group=seed % 2 * rng.choice([0, 0, 0, 1, len(texts)]))
            lengths[sequence] = rng.randint(1, 20)
            if rng.random() < 0.2:  # It is scored, so its answer is given.
                sequence.tokens += rng.choices(range(3), k=lengths[sequence] - 1)
            texts.append(sequence.tokens)
        live = [*batcher.running, *batcher.admission.waiting]
        if live and rng.random() < 0.1:
            batcher.remove(rng.choice(live))
        elif live:
            step(batcher, lengths, pick=lambda _: rng.randrange(3))
        batcher.tree.check()
    finish(batcher, lengths)
    batcher.tree.check()
    assert batcher.tree.held_pages == 0


@pytest.mark.parametrize("seed", range(60))
def test_every_row_sees_its_own_text_when_steps_are_scheduled_ahead(seed):
    rng = random.Random(seed)
    window = rng.choice([0, 0, 7, 30])
    batcher = make(pages=rng.choice([8, 11, 200]), chunk=rng.choice([3, 17, 512]), window=window)
    texts, live, drawn = [[0]], set(), []  # Drawn: a sequence, what its row saw, and its token.

    def feed(places):
        tokens = [token for _, _, token in drawn]
        return tokens[places] if isinstance(places, slice) else [tokens[each] for each in places]

    def end(sequence):
        live.remove(sequence)
        batcher.remove(sequence)

    for turn in range(2000):
        if turn < 150 and rng.random() < 0.2:
            stem = rng.choice(texts)[: rng.randint(1, 60)]
            text = stem + rng.choices(range(3), k=rng.choice([0, 1, 15]))
            sequence = add(batcher, text, group=seed % 2 * rng.choice([0, 0, 0, 1, len(texts)]))
            sequence.limit = rng.choice([1, 2, 9, 50])
            if rng.random() < 0.2:
                sequence.tokens += rng.choices(range(3), k=sequence.limit - 1)
            texts.append(sequence.tokens)
            live.add(sequence)
        if live and rng.random() < 0.03:
            end(rng.choice([*batcher.running, *batcher.admission.waiting]))
        if not live:
            drawn = []
            continue
        seen, reads = (batcher.step_ahead(feed) if drawn else batcher.step()) or ([], [])
        for sequence, text, token in drawn:
            if sequence in live:
                assert text == sequence.tokens[: sequence.first_logit_position + 1][-window:]
                sequence.num_output_tokens += 1
                if sequence.first_logit_position == len(sequence.tokens):
                    sequence.tokens.append(token)
                if sequence.num_output_tokens == sequence.limit:
                    assert sequence not in dict(reads)  # No step is wasted on a known end.
                if sequence.num_output_tokens == sequence.limit or rng.random() < 0.02:
                    end(sequence)
        drawn = [(sequence, seen[row], rng.randrange(3)) for sequence, row in reads]
        batcher.tree.check()
    assert (live, batcher.tree.held_pages) == (set(), 0)


def test_samples_share_a_row_for_as_long_as_they_draw_the_same_tokens():
    batcher = make()
    samples = [add(batcher, [1, 2]) for _ in range(3)]
    finish(
        batcher,
        dict.fromkeys(samples, 4),
        pick=lambda s: s.num_output_tokens > 1 and s is samples[0],
    )
    assert batcher.forward.rows == [2, 1, 2, 2]


def test_64_samples_hold_one_copy_of_a_long_prompt_and_read_it_together():
    batcher = make(pages=400, size=64)
    batcher.forward = lambda batch: batches.append(batch)
    batches = []
    samples = [add(batcher, range(4000)) for _ in range(64)]
    while not batcher.step()[1]:
        pass
    for index, sample in enumerate(samples):
        sample.tokens.append(index)
        sample.num_output_tokens += 1
    batcher.step()
    assert [len(batch.tokens) for batch in batches] == [512] * 7 + [416, 64]
    assert batcher.tree.held_pages == 4000 // PAGE + 64
    assert [sample.cached_tokens for sample in samples] == [0] + [4000] * 63
    plan = make_plan(batches[-1], 0, Tile(64, 4096))
    assert sorted(plan.blocks[:, [1, 3]].tolist()) == [[1, 1]] * 64 + [[64, 4000]]


def test_decoding_goes_on_beside_a_long_prefill():
    batcher = make(chunk=16)
    short = add(batcher, [1])
    lengths = {short: 9}
    step(batcher, lengths)
    long = add(batcher, [2] * 40)
    lengths[long] = 1
    assert [step(batcher, lengths) for _ in range(3)] == [[short], [short], [short, long]]
    assert batcher.forward.rows == [1, 17, 17, 9]


@pytest.mark.parametrize(
    ("batching", "expected"),
    [
        ("continuous", ["ab", "bc", "b"]),
        ("static", ["ab", "b", "b", "c"]),
        ("none", ["a", "b", "b", "b", "c"]),
    ],
)
def test_the_batching_modes(batching, expected):
    batcher = make(batching=batching, size=2)
    lengths = {add(batcher, [ord(name)]): n for name, n in {"a": 1, "b": 3, "c": 1}.items()}
    steps = finish(batcher, lengths)
    assert ["".join(chr(each.tokens[0]) for each in got) for got in steps] == expected


def test_the_least_recently_used_text_is_evicted():
    batcher = make(pages=4)

    def cached(token):
        sequence = add(batcher, [token] * 32)
        finish(batcher, {sequence: 1})
        return sequence.cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 31, 0, 31, 0]


def test_a_sequence_that_fills_the_pool_runs_though_others_cut_its_path_into_pieces():
    batcher = make(pages=4)
    text = list(range(64))
    for length in (3, 6, 9):
        finish(batcher, {add(batcher, [*text[:length], -1]): 1})
    sequence = add(batcher, text)
    finish(batcher, {sequence: 1})
    assert sequence.num_output_tokens == 1


def steps_under_load(count, fails):
    """Rows in each of `count` steps of an engine that never idles. Failed steps give None."""
    batcher, sizes = make(pages=10_000, size=8), []
    batcher.forward = lambda batch: len(batch.tokens)
    for index in range(count):
        while sum(batcher.occupancy()[:2]) < 16:
            add(batcher, [len(batcher.admission.waiting), index])
        _, reads = batcher.step()
        if fails(index, len(reads)):
            assert batcher.recover(out_of_memory=True) == []
            sizes.append(None)
            continue
        sizes.append(len(reads))
        for sequence, _ in reads:
            batcher.remove(sequence)
    return sizes


def test_a_busy_engine_gets_its_batch_back_once_memory_is_back():
    sizes = steps_under_load(1000, lambda index, rows: index in (5, 7))
    assert (sizes[0], sizes[20], sizes[-1]) == (8, 2, 8)


def test_a_batch_that_never_fits_is_tried_ever_more_rarely():
    sizes = steps_under_load(5000, lambda index, rows: rows > 4)
    assert set(sizes) == {None, 4}
    assert sizes[:2500].count(None) > sizes[2500:].count(None) == 1


def test_memory_that_runs_out_now_and_then_does_not_wear_the_batch_down():
    sizes = steps_under_load(4000, lambda index, rows: index % 600 == 599)
    assert set(sizes) == {None, 4, 8}
