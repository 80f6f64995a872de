"""Transformer layers over packed tokens: all texts of a batch end to end, with no padding between them.

Only attention needs to know where a text ends. It gathers each text's tokens into a padded row, and collects
the result again, so padding costs a few percent of a layer instead of all of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder

# What is added to attention's scores, the mask among it; or what makes that from the queries and the keys.
Bias = str | Callable[[str, str], str]


@dataclass
class Attention:
    query: Any
    key: Any
    value: Any
    output: Any
    norm: Any


@dataclass
class FeedForward:
    up: Any
    down: Any
    norm: Any
    activation: str


class PackedLayers:
    def __init__(self, graph: GraphBuilder, heads: int, width: int) -> None:
        self._graph, self._heads, self._width = graph, heads, width
        self._spread = graph.input("spread", ["texts", 1, "longest"])  # for each padded place, its token
        self._collect = graph.input("collect", ["tokens", heads])  # for each token and head, its padded place
        self.mask = graph.input("mask", ["texts", 1, 1, "longest"], is_float=True)
        self._indices: dict[tuple[int, int], str] = {}

    def pick(self, tokens: str) -> str:
        """Of each text, the one token that a classifier reads."""
        return self._graph.op("Gather", tokens, self._graph.input("picked", ["texts"]))

    def attend(
        self,
        queries: str,
        source: str,
        layer: Attention,
        bias: Bias,
        *,
        picked: bool = False,
        scale: float | None = None,
    ) -> str:
        """Multi-head attention. `queries` has all tokens, or with `picked` one for each text."""
        graph, size = self._graph, self._width // self._heads
        scale = scale or size**-0.5
        if queries == source:
            joined = graph.linear(source, layer.query, layer.key, layer.value, scales=[scale])
            query, key, value = self.by_head(joined, 3)
        else:
            key, value = self.by_head(graph.linear(source, layer.key, layer.value), 2)
            query = graph.linear(queries, layer.query, scales=[scale])
            query = graph.reshape(query, -1, self._heads, 1, size) if picked else self.by_head(query, 1)[0]
        mixed = self.mix(query, key, value, bias if isinstance(bias, str) else bias(query, key), picked=picked)
        return graph.layer_norm(graph.op("Add", graph.linear(mixed, layer.output), queries), layer.norm)

    def mix(self, query: str, key: str, value: str, bias: str, *, picked: bool = False) -> str:
        """From scaled queries, keys and values by head, the packed tokens that attention gives."""
        graph = self._graph
        scores = graph.op("MatMul", query, graph.op("Transpose", key, perm=[0, 1, 3, 2]))
        mixed = graph.op("MatMul", graph.op("Softmax", graph.op("Add", scores, bias), axis=-1), value)
        if not picked:
            mixed = graph.op("Gather", graph.reshape(mixed, -1, self._width // self._heads), self._collect)
        return graph.reshape(mixed, -1, self._width)

    def by_distance(self, table: Any, *, picked: bool = False) -> str:
        """For each query and key, `table`'s entry for the query's place less the key's. Its middle one is for 0."""
        graph, columns = self._graph, self._graph.input("columns", ["longest"])
        queries = graph.constant(np.zeros((1, 1), np.int64)) if picked else graph.reshape(columns, -1, 1)
        middle = graph.op("Add", queries, graph.integers(len(table) // 2))
        return graph.op("Gather", graph.constant(table), graph.op("Sub", middle, columns))

    def spread(self, tokens: str) -> str:
        """Packed tokens as [texts, 1, longest, width]. What stands beyond a text's end must be masked."""
        return self._graph.op("Gather", tokens, self._spread)

    def feed_forward(self, tokens: str, layer: FeedForward) -> str:
        graph = self._graph
        update = graph.linear(graph.activate(graph.linear(tokens, layer.up), layer.activation), layer.down)
        return graph.layer_norm(graph.op("Add", update, tokens), layer.norm)

    def by_head(self, joined: str, parts: int) -> list[str]:
        """Split [tokens, parts * width] into parts of [texts, heads, longest, size], each with one copy."""
        pieces = self._graph.reshape(joined, -1, self._width // self._heads)
        return [self._graph.op("Gather", pieces, self._index(part, parts)) for part in range(parts)]

    def _index(self, part: int, parts: int) -> str:
        if (part, parts) not in self._indices:
            graph = self._graph
            first = graph.op("Mul", self._spread, graph.constant(np.int64(parts * self._heads)))
            heads = np.arange(part * self._heads, (part + 1) * self._heads, dtype=np.int64).reshape(1, -1, 1)
            self._indices[part, parts] = graph.op("Add", first, graph.constant(heads))
        return self._indices[part, parts]
