"""Prints a tree, for a person who wants to see what was drafted and what was kept."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_spec.tree.tree import Source, Tree


def render(
    tree: Tree, row: int = 0, path: Sequence[int] = (), spell: Callable[[int], object] = int
) -> str:
    """One request's tree, with a star on each node of `path`. `spell` turns a token into text."""
    one = jax.tree.map(lambda field: np.asarray(field[row]), tree)
    accepted = set(np.asarray(path).tolist())

    def lines(node: int, branch: str, indent: str) -> Iterator[str]:
        sources = "+".join(str(source.name).lower() for source in Source(int(one.sources[node])))
        label = (
            f"{spell(int(one.tokens[node]))!r} {one.probs[node]:.2f} {sources}" if node else "root"
        )
        yield f"{branch}{'* ' * (node in accepted)}{label}".rstrip()
        children = np.flatnonzero(one.parents == node).tolist()
        for child in children:
            last = child == children[-1]
            yield from lines(
                child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  ")
            )

    return "\n".join(lines(0, "", ""))
