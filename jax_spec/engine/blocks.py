"""The block table's bookkeeping: reference counts, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from jax_spec.ragged import BLOCK


def extend_digests(digests: list[bytes], tokens: Sequence[int]) -> None:
    """Name each further full block by all the text up to it, and by the token after it.

    That token counts because a draft head caches it with the block's last position.
    """
    for start in range(len(digests) * BLOCK, len(tokens) - BLOCK, BLOCK):
        content = b"".join(digests[-1:]) + array("i", tokens[start : start + BLOCK + 1]).tobytes()
        digests.append(hashlib.blake2b(content, digest_size=16).digest())


class BlockPool:
    """A block is in use, idle but still holding a known prefix, or blank.

    On the CPU a block takes memory once it is written. So idle blocks are reused before untouched
    ones, as soon as they outnumber both `idle_allowance` and the most that were ever in use.
    """

    def __init__(self, size: int, idle_allowance: int = 0) -> None:
        self.size = size
        self._idle_allowance = idle_allowance
        self._references: dict[int, int] = {}
        self._untouched = 0  # no block from here on was ever handed out
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def blank(self) -> "BlockPool":
        return BlockPool(self.size, self._idle_allowance)

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size and len(self._idle) <= self._idle_allowance:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        self.share([block])
        self._idle_allowance = max(self._idle_allowance, len(self._references))
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._digests:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, digest: bytes, block: int) -> None:
        """Offer a full, committed block to later requests."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[block] = block, digest

    def cached_prefix(self, digests: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            blocks.append(self._by_digest[digest])
        return blocks

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        for table in self._idle, self._by_digest, self._digests:
            table.clear()
