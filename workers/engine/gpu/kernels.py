"""The Triton programs of paged attention: store, attend block by block, and merge.

They find their work in a table: int32 sections laid end to end, where entry i holds the start of
section i. A plan is seven sections, from `first` on. No size of a batch is an argument, so nothing
is compiled again as batches change, and a captured launch serves whatever the table holds next.
All other tensors are contiguous. A name that ends in _PAD is a size rounded up to a power of two.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from scaffold.workers.engine.scheduling.prefix_tree import ZERO_SLOT

SECTIONS = ("positions", "slot_mapping", "blocks", "rows", "keys", "parts", "bounds")
_POSITIONS, _WRITES, _BLOCKS, _ROWS, _KEYS, _PARTS, _BOUNDS = map(tl.constexpr, range(7))
_BLOCK_FIELDS = tl.constexpr(5)
_ZERO_SLOT = tl.constexpr(ZERO_SLOT)

# The best score of a row that has seen nothing. It is finite, since -inf less -inf is NaN.
_NOTHING = tl.constexpr(-1e30)


@triton.jit
def _section(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return table + tl.load(table + index)


@triton.jit
def slot_of(table: tl.tensor, first: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where the row's key and value go."""
    return tl.load(_section(table, first + _WRITES) + row).to(tl.int64)


@triton.jit(do_not_specialize=["first"])
def store(
    table: tl.tensor,
    first: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    pool: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
) -> None:
    """The grid is (rows, key heads)."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = row * KEY_HEADS + head
    target = pool + (slot_of(table, first, row) * KEY_HEADS + head) * (KEY + VALUE)
    k, v = tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    tl.store(target + k, tl.load(key + source * KEY + k, k < KEY), k < KEY)
    tl.store(target + KEY + v, tl.load(value + source * VALUE + v, v < VALUE), v < VALUE)


@triton.jit(do_not_specialize=["first", "window"])
def attend(
    table: tl.tensor,
    first: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    ABOVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
) -> None:
    """Write each part's result and log-sum-exp. The grid is (any number, key heads, pieces).

    A block has a line for each of its rows and each query head of the group. This launch takes
    the blocks of more than ABOVE lines that its pieces cover. A program takes one piece of HEIGHT
    lines, and reads STEP keys at a time.
    """
    key_head, top = tl.program_id(1), tl.program_id(2) * HEIGHT
    positions, rows = _section(table, first + _POSITIONS), _section(table, first + _ROWS)
    blocks, slots = _section(table, first + _BLOCKS), _section(table, first + _KEYS)
    starts = table + first + _BLOCKS
    count = (tl.load(starts + 1) - tl.load(starts)) // _BLOCK_FIELDS
    line, k, v = top + tl.arange(0, HEIGHT), tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    head = key_head * GROUP + line % GROUP
    in_key, in_value = k[None, :] < KEY, v[None, :] < VALUE

    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        block = blocks + index * _BLOCK_FIELDS
        lines = tl.load(block + 1) * GROUP
        if (lines > tl.maximum(top, ABOVE)) & (lines <= tl.num_programs(2) * HEIGHT):
            first_key, keys = tl.load(block + 2), tl.load(block + 3)
            real = line < lines
            part = tl.load(block) + line // GROUP
            row = tl.load(rows + part, real, 0)
            last_seen = tl.load(positions + row) - tl.load(block + 4)
            source = query + (row.to(tl.int64) * (KEY_HEADS * GROUP) + head) * KEY
            queries = tl.load(source[:, None] + k[None, :], in_key, 0.0).to(pool.dtype.element_ty)

            best = tl.full([HEIGHT], _NOTHING, tl.float32)
            total = tl.full([HEIGHT], 0.0, tl.float32)
            result = tl.full([HEIGHT, VALUE_PAD], 0.0, tl.float32)
            for start in range(0, keys, STEP):
                nth = start + tl.arange(0, STEP)
                slot = tl.load(slots + first_key + nth, nth < keys, _ZERO_SLOT).to(tl.int64)
                stored = pool + (slot[:, None] * KEY_HEADS + key_head) * (KEY + VALUE)
                some_keys = tl.load(stored + k[None, :], in_key, 0.0)
                # "ieee" keeps float32 from being rounded to TF32. Other types ignore it.
                scores = tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * scale
                if SOFTCAP > 0:  # tanh, which Triton's language lacks.
                    scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (2 / SOFTCAP)) + 1)
                distance = last_seen[:, None] - nth[None, :]
                seen = (nth[None, :] < keys) & (distance >= 0) & (distance < window)
                scores = tl.where(seen, scores, float("-inf"))

                new_best = tl.maximum(best, tl.max(scores, 1))
                fade, weights = tl.exp(best - new_best), tl.exp(scores - new_best[:, None])
                values = tl.load(stored + KEY + v[None, :], in_value, 0.0)
                result *= fade[:, None]
                result = tl.dot(weights.to(values.dtype), values, result, input_precision="ieee")
                total = total * fade + tl.sum(weights, 1)
                best = new_best

            total = tl.maximum(total, 1.0)  # It is less only for a row that saw nothing.
            target = part.to(tl.int64) * (KEY_HEADS * GROUP) + head
            tl.store(lses + target, best + tl.log(total), real)
            places = partials + target[:, None] * VALUE + v[None, :]
            tl.store(places, result / total[:, None], real[:, None] & in_value)


@triton.jit(do_not_specialize=["first"])
def merge(
    table: tl.tensor,
    first: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PAD: tl.constexpr,
) -> None:
    """The grid is (rows, heads / STEP). A row of padding has no parts, and comes out as zeros."""
    row = tl.program_id(0)
    head, v = tl.program_id(1) * STEP + tl.arange(0, STEP), tl.arange(0, VALUE_PAD)
    real = head < HEADS
    inside = real[:, None] & (v[None, :] < VALUE)
    parts, bounds = _section(table, first + _PARTS), _section(table, first + _BOUNDS)

    # A sink is one more part, whose result is zero.
    best = tl.full([STEP], _NOTHING, tl.float32)
    if sinks is not None:
        best = tl.maximum(best, tl.load(sinks + head, real, 0.0).to(tl.float32))
    total = tl.full([STEP], 1.0, tl.float32)
    result = tl.full([STEP, VALUE_PAD], 0.0, tl.float32)
    for index in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        source = tl.load(parts + index).to(tl.int64) * HEADS + head
        lse = tl.load(lses + source, real, 0.0)
        partial = tl.load(partials + source[:, None] * VALUE + v[None, :], inside, 0.0)
        new_best = tl.maximum(best, lse)
        fade, weight = tl.exp(best - new_best), tl.exp(lse - new_best)
        result = result * fade[:, None] + partial * weight[:, None]
        total = total * fade + weight
        best = new_best
    target = row.to(tl.int64) * HEADS + head
    tl.store(output + target[:, None] * VALUE + v[None, :], result / total[:, None], inside)
