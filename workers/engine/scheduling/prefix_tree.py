"""Which slot of the KV pool holds which token. No token with the same past is stored twice.

The pool is handed out in pages. A node of the tree is a run of tokens in neighbouring slots of
one page, and a path from the root spells a text. Texts may part at any token: the node is split,
and the newcomer goes on in a page of its own, so nothing is copied or computed again. A page
belongs to the node at its start, which is an ancestor of the page's other nodes.

A running sequence holds every node on its path. What nobody holds stays cached until its page is
needed, and goes leaf by leaf, least recently used first.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

PAGE = 16

# The first page is never handed out.
ZERO_SLOT = 0  # Stays zero, so padding may read it.
DISCARD_SLOT = 1  # Padding, and tokens that are cached already, write here.


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node"
    position: int  # Of its first token in the text.
    slot: int  # Of its first token in the pool.
    tokens: list[int]
    room: int  # Free slots after its last token. Only a leaf has any.
    holders: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)

    @property
    def owns_page(self) -> bool:
        return self.slot % PAGE == 0


@dataclass(eq=False, slots=True)
class Cursor:
    """A sequence's hold on the tree: the slot of each of its tokens so far."""

    node: Node
    slots: "array[int]" = field(default_factory=lambda: array("i"))


class PrefixTree:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.clear()

    def clear(self) -> None:
        """Forget everything. Cursors from before must not be used again."""
        self.held_pages = 0
        self._root = Node(None, 0, 0, [], room=0)  # type: ignore[arg-type]
        self._free = list(range(self.pages, 0, -1))
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def available_pages(self) -> int:
        return self.pages - self.held_pages

    def cursor(self) -> Cursor:
        return Cursor(self._root)

    def follow(self, cursor: Cursor, tokens: Sequence[int], end: int) -> None:
        """Advance over as much of `tokens[:end]` as is cached."""
        slots = cursor.slots
        while (position := len(slots)) < end:
            node = self._settle(cursor)
            offset = position - node.position
            if offset == len(node.tokens):
                child = node.children.get(tokens[position])
                if child is None:
                    return
                self._enter(cursor, child)
                node, offset = child, 0
            wanted = tokens[position : min(end, node.position + len(node.tokens))]
            count = _common_length(node.tokens[offset:], wanted)
            slots.extend(range(node.slot + offset, node.slot + offset + count))
            if count < len(wanted):
                return

    def grow(self, cursor: Cursor, tokens: Sequence[int], end: int) -> None:
        """Give new slots to the rest of `tokens[:end]`, as far as pages last. Call `follow` first.

        Others can follow these tokens at once, so the caller must compute them in this step.
        """
        slots = cursor.slots
        while (position := len(slots)) < end:
            node = self._settle(cursor)
            if not node.room or position < node.position + len(node.tokens):
                if not self.available_pages:
                    return
                if position < node.position + len(node.tokens):
                    self._split(node, position - node.position)
                    node = self._settle(cursor)
                child = Node(node, position, self._take_page() * PAGE, [], room=PAGE)
                node.children[tokens[position]] = child
                self._enter(cursor, child)
                node = child
            count = min(node.room, end - position)
            first = node.slot + len(node.tokens)
            slots.extend(range(first, first + count))
            node.tokens.extend(tokens[position : position + count])
            node.room -= count

    def release(self, cursor: Cursor) -> None:
        while cursor.node is not self._root:
            self._leave(cursor)
        del cursor.slots[:]

    def check(self) -> None:
        """Raise if a page is lost or used twice, or the counts are wrong."""
        nodes = list(self._walk())
        owners = [node for node in nodes if node.owns_page]
        pages = sorted(self._free + [node.slot // PAGE for node in owners])
        idle = {node for node in nodes if not node.holders and not node.children}
        if (
            pages != list(range(1, self.pages + 1))
            or self.held_pages != sum(node.holders > 0 for node in owners)
            or idle != set(self._evictable)
        ):
            raise AssertionError("The prefix tree is inconsistent.")

    def _walk(self) -> Iterator[Node]:
        stack = list(self._root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def _settle(self, cursor: Cursor) -> Node:
        """After a split, a cursor may be on a tail that its text never reached."""
        while cursor.node.position >= len(cursor.slots) and cursor.node is not self._root:
            self._leave(cursor)
        return cursor.node

    def _enter(self, cursor: Cursor, node: Node) -> None:
        if not node.holders:
            self.held_pages += node.owns_page
            self._evictable.pop(node, None)
        node.holders += 1
        cursor.node = node

    def _leave(self, cursor: Cursor) -> None:
        node = cursor.node
        node.holders -= 1
        if not node.holders:
            self.held_pages -= node.owns_page
            if not node.children:
                self._evictable[node] = None
        cursor.node = node.parent

    def _split(self, tail: Node, count: int) -> None:
        """Move the first tokens to a new parent. Cursors stay on the tail."""
        head = Node(tail.parent, tail.position, tail.slot, tail.tokens[:count], 0, tail.holders)
        head.parent.children[head.tokens[0]] = head
        del tail.tokens[:count]
        tail.parent = head
        tail.position += count
        tail.slot += count
        head.children[tail.tokens[0]] = tail

    def _take_page(self) -> int:
        while not self._free:
            leaf, _ = self._evictable.popitem(last=False)
            parent = leaf.parent
            del parent.children[leaf.tokens[0]]
            if leaf.owns_page:
                self._free.append(leaf.slot // PAGE)
            if parent is not self._root and not parent.children and not parent.holders:
                self._evictable[parent] = None
                self._evictable.move_to_end(parent, last=False)
        return self._free.pop()


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
