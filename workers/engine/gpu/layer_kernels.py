"""The Triton programs that stand between a decoder layer's products. Each does several jobs.

They compute in float32 and round once, as they store. In float16 the square of a large hidden
value would overflow. The conventions are those of kernels.py.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from scaffold.workers.engine.gpu.kernels import slot_of


@triton.jit
def add_and_norm(
    hidden: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """Add the scaled addend to `hidden` in place, and write the sum's norm. The grid is (rows,)."""
    column = tl.arange(0, SIZE_PAD)
    real, place = column < SIZE, tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(hidden + place, real, 0.0).to(tl.float32)
    x += tl.load(addend + place, real, 0.0).to(tl.float32) * scale
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / SIZE + epsilon)
    tl.store(hidden + place, x, real)  # After the sum, by when every warp has read the old values.
    tl.store(output + place, normed * tl.load(weight + column, real, 0.0).to(tl.float32), real)


@triton.jit
def _turned(
    heads: tl.tensor,
    real: tl.tensor,
    turns: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> tl.tensor:
    """Normed if there is a weight, and then turned. `heads` is a column of addresses."""
    entry = tl.arange(0, SIZE_PAD)[None, :]
    is_low, turning = entry < PAIRS, entry < 2 * PAIRS
    partner = tl.where(is_low, entry + PAIRS, entry - PAIRS)
    own = tl.load(heads + entry, real & (entry < SIZE), 0.0).to(tl.float32)
    other = tl.load(heads + partner, real & turning, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        own *= scale * tl.load(weight + entry, entry < SIZE, 0.0).to(tl.float32)
        other *= scale * tl.load(weight + partner, turning, 0.0).to(tl.float32)
    pair = tl.where(is_low, entry, partner)
    cos, sin = tl.load(turns + pair, turning, 1.0), tl.load(turns + PAIRS + pair, turning, 0.0)
    return own * cos + other * tl.where(is_low, -sin, sin)


@triton.jit(do_not_specialize=["first"])
def rotate_and_store(
    table: tl.tensor,
    first: tl.tensor,
    qkv: tl.tensor,
    turns: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    PAIRS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """Write the finished queries, and store the keys and values. The grid is (rows, key heads)."""
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    entry = tl.arange(0, SIZE_PAD)[None, :]
    source = qkv + row * (KEY_HEADS * (GROUP + 2) * SIZE)
    turns += row * (2 * PAIRS)

    member = tl.arange(0, GROUP_PAD)[:, None]
    start, real = (key_head * GROUP + member) * SIZE, member < GROUP
    queries = _turned(
        source + start, real, turns, query_weight, query_epsilon, PAIRS, SIZE, SIZE_PAD
    )
    query += row * (KEY_HEADS * GROUP * SIZE)
    tl.store(query + start + entry, queries, real & (entry < SIZE))

    lone = tl.arange(0, 1)[:, None]
    source += (KEY_HEADS * GROUP + key_head + lone) * SIZE
    key = _turned(source, lone == 0, turns, key_weight, key_epsilon, PAIRS, SIZE, SIZE_PAD)
    value = tl.load(source + KEY_HEADS * SIZE + entry, entry < SIZE)
    target = pool + (slot_of(table, first, row) * KEY_HEADS + key_head) * (2 * SIZE) + entry
    tl.store(target, key, entry < SIZE)
    tl.store(target + SIZE, value, entry < SIZE)


@triton.jit
def gate(
    gate_up: tl.tensor,
    output: tl.tensor,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, SIZE / STEP). Both activations are x times a sigmoid."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    real, source = column < SIZE, gate_up + row * (2 * SIZE) + column
    x = tl.load(source, real, 0.0).to(tl.float32)
    up = tl.load(source + SIZE, real, 0.0).to(tl.float32)
    slope = 1.5957691216057308 * (1 + 0.044715 * x * x) if GELU else 1.0  # The root of 8 / pi.
    tl.store(output + row * SIZE + column, x * tl.sigmoid(x * slope) * up, real)
