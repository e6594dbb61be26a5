"""Which slot of the KV pool holds which token. No token with the same past is stored twice.

The pool is handed out in pages. A node of the tree is a run of tokens in neighbouring slots of
one page, and a path from the root spells a text. Texts may part at any token: the node is split,
and the newcomer goes on in a page of its own, so nothing is copied or computed again. A page
belongs to its first node, which is an ancestor of the page's other nodes.

A running sequence holds every node on its path. What nobody holds stays cached until its page is
needed, and goes leaf by leaf, least recently used first.

A sequence that decodes alone leaves the tree, and goes on in pages that are lent to it. Its text
joins the tree when it is released, as far as no other sequence has put the same text there.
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
    owns_page: bool = False
    holders: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Cursor:
    """A sequence's hold on the tree: the slot of each of its tokens so far."""

    node: Node
    slots: "array[int]" = field(default_factory=lambda: array("i"))
    left_at: int | None = None  # The position at which it left the tree.
    lent_slot: int = 0  # The first free slot of its last node's page, if it got that room.
    lent_pages: list[int] = field(default_factory=list)

    @property
    def next_slot(self) -> int:
        """After it has left the tree. A multiple of `PAGE` means that it needs a new page."""
        return self.lent_slot if len(self.slots) == self.left_at else self.slots[-1] + 1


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
        self._lent: set[int] = set()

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
                node = self._branch(cursor, tokens[position], None)
            _fill(node, slots, tokens, end)

    def detach(self, cursor: Cursor) -> None:
        """From now on the cursor's owner appends its slots itself, from `next_slot` on."""
        node = self._settle(cursor)
        cursor.left_at = len(cursor.slots)
        if node.room and cursor.left_at == node.position + len(node.tokens):
            cursor.lent_slot, node.room = node.slot + len(node.tokens), 0

    def lend_page(self, cursor: Cursor) -> int:
        page = self._take_page()
        cursor.lent_pages.append(page)
        self._lent.add(page)
        self.held_pages += 1
        return page

    def release(self, cursor: Cursor, tokens: Sequence[int] = ()) -> None:
        """What a detached cursor has stored of `tokens` stays cached."""
        if cursor.left_at is not None:
            self._adopt(cursor, cursor.left_at, tokens)
        while cursor.node is not self._root:
            self._leave(cursor)
        del cursor.slots[:]

    def check(self) -> None:
        """Raise if a page is lost or used twice, or the counts are wrong."""
        nodes = list(self._walk())
        owners = [node for node in nodes if node.owns_page]
        pages = sorted([*self._free, *self._lent, *(node.slot // PAGE for node in owners)])
        idle = {node for node in nodes if not node.holders and not node.children}
        if (
            pages != list(range(1, self.pages + 1))
            or self.held_pages != len(self._lent) + sum(node.holders > 0 for node in owners)
            or idle != set(self._evictable)
        ):
            raise AssertionError("The prefix tree is inconsistent.")

    def _walk(self) -> Iterator[Node]:
        stack = list(self._root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def _adopt(self, cursor: Cursor, left_at: int, tokens: Sequence[int]) -> None:
        slots, stored = cursor.slots, cursor.slots[:]
        end = min(len(stored), len(tokens))
        del slots[left_at:]
        self.held_pages -= len(cursor.lent_pages)
        self.follow(cursor, tokens, end)
        while (position := len(slots)) < end:
            _fill(self._branch(cursor, tokens[position], stored[position]), slots, tokens, end)
        self._free += [page for page in cursor.lent_pages if page in self._lent]
        self._lent.difference_update(cursor.lent_pages)

    def _branch(self, cursor: Cursor, token: int, slot: int | None) -> Node:
        """Enter a new, empty node where the cursor stands: at a slot lent to it, or a new page."""
        node, position = self._settle(cursor), len(cursor.slots)
        if position < node.position + len(node.tokens):
            self._split(node, position - node.position)
            node = self._settle(cursor)
        node.room = 0
        owns_page = slot is None or slot // PAGE in self._lent
        if slot is None:
            slot = self._take_page() * PAGE
        self._lent.discard(slot // PAGE)
        node.children[token] = child = Node(node, position, slot, [], PAGE - slot % PAGE, owns_page)
        self._enter(cursor, child)
        return child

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
        tokens = tail.tokens[:count]
        head = Node(tail.parent, tail.position, tail.slot, tokens, 0, tail.owns_page, tail.holders)
        head.parent.children[head.tokens[0]] = head
        del tail.tokens[:count]
        tail.parent, tail.owns_page = head, False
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


def _fill(node: Node, slots: "array[int]", tokens: Sequence[int], end: int) -> None:
    """Put the next of `tokens[:end]` into the room of the node at which `slots` ends."""
    position = len(slots)
    count = min(node.room, end - position)
    first = node.slot + len(node.tokens)
    slots.extend(range(first, first + count))
    node.tokens.extend(tokens[position : position + count])
    node.room -= count


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
