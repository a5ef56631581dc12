"""Token sequences stored once where they start alike."""

from collections.abc import Sequence

import numpy as np
import torch

ROOT = -1


class TokenTree:
    """Nodes are numbered as they are added, so a node's ancestors all come before it."""

    def __init__(self, rows: int) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._creators: list[int] = []  # the row that added each node
        self._children: dict[tuple[int, int], int] = {}
        self._on_path = np.zeros((rows, 256), dtype=bool)

    def __len__(self) -> int:
        return len(self.tokens)

    def insert(self, row: int, tokens: Sequence[int], fresh_from: int = 0) -> list[int]:
        """Make `tokens` the row's whole sequence. Returns their nodes."""
        self._on_path[row] = False
        path = [ROOT]
        for token in tokens[:-1]:
            path.append(self.extend(row, path[-1], token))
        return [*path[1:], self.extend(row, path[-1], tokens[-1], fresh_from)]

    def extend(self, row: int, parent: int, token: int, fresh_from: int = 0) -> int:
        """The node for `token` after `parent`. One numbered below `fresh_from` is not reused."""
        node = self._children.get((parent, token), ROOT)
        if node < fresh_from:
            node = self._children[parent, token] = len(self.tokens)
            self.tokens.append(token)
            self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
            self._creators.append(row)
            if node == self._on_path.shape[1]:
                self._on_path = np.pad(self._on_path, ((0, 0), (0, node)))
        self._on_path[row, node] = True
        return node

    def path_of(self, node: int) -> np.ndarray:
        """Up to this new node, which nodes are it or its ancestors."""
        return self._on_path[self._creators[node]]

    def visibility(self, start: int, end: int) -> torch.Tensor:
        """For the nodes from `start` to `end`: which nodes are they or their ancestors."""
        not_later = np.arange(end) <= np.arange(start, end)[:, None]
        return torch.from_numpy(self._on_path[self._creators[start:end], :end] & not_later)
