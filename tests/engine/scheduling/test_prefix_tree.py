"""The prefix tree beside a plain model of it: a dict from each slot to the text that ends there."""

import random

import pytest

from scaffold.workers.engine.scheduling.prefix_tree import PAGE, PrefixTree


class Checked:
    def __init__(self, pages):
        self.tree = PrefixTree(pages)
        self.stored = {}
        self.live = {}  # From each cursor to its text.
        self.evicts = False

    def advance(self, cursor, end):
        text = self.live[cursor]
        self.tree.follow(cursor, text, end)
        found = len(cursor.slots)
        if found < end:  # What is held, or was never evicted, must be found.
            known = self.held().values() if self.evicts else self.stored.values()
            assert text[: found + 1] not in known
        held = self.held()
        self.tree.grow(cursor, text, end)
        assert len(cursor.slots) == end or self.tree.available_pages == 0
        for position in range(found, len(cursor.slots)):
            slot = cursor.slots[position]
            assert slot not in held
            assert PAGE <= slot < (self.tree.pages + 1) * PAGE
            self.stored[slot] = text[: position + 1]

    def held(self):
        return {
            slot: text[: position + 1]
            for cursor, text in self.live.items()
            for position, slot in enumerate(cursor.slots)
        }

    def check(self):
        self.tree.check()
        for cursor, text in self.live.items():
            pasts = [text[:end] for end in range(1, len(cursor.slots) + 1)]
            assert [self.stored[slot] for slot in cursor.slots] == pasts
        held = self.held()
        assert len(set(held.values())) == len(held), "A token is stored twice."
        assert self.tree.held_pages == len({slot // PAGE for slot in held})


@pytest.mark.parametrize("seed", range(30))
def test_a_slot_holds_its_text_and_no_text_is_held_twice(seed):
    rng = random.Random(seed)
    pages = rng.choice([3, 8, 20, 2000])
    model, texts = Checked(pages), [()]
    model.evicts = pages < 2000
    for _ in range(150):
        action = rng.random()
        if action < 0.25 or not model.live:
            stem = rng.choice(texts)[: rng.randrange(50)]
            texts.append(stem + tuple(rng.choices(range(2), k=rng.randint(1, 30))))
            model.live[model.tree.cursor()] = texts[-1]
        elif action < 0.8:
            cursor = rng.choice(list(model.live))
            model.advance(cursor, rng.randint(len(cursor.slots), len(model.live[cursor])))
        else:
            cursor = rng.choice(list(model.live))
            model.tree.release(cursor)
            del model.live[cursor]
        model.check()
