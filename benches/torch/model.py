"""A Llama-style transformer with random weights, whole or as one rank's part of a tensor-parallel one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

AllReduce = Callable[[Tensor], object]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    context: int
    shared_heads: int = 8  # of keys and values
    vocabulary: int = 32_000


def alone(_: Tensor) -> None:
    """Stands where a rank has nobody to add to its result."""


class Layer(nn.Module):  # type: ignore[misc]
    """Attention and a gated MLP, cut in `parts` as Megatron does: each half ends in an all-reduce."""

    def __init__(self, shape: Shape, parts: int = 1) -> None:
        super().__init__()
        self.head = shape.width // shape.heads
        self.heads = [count // parts for count in (shape.heads, shape.shared_heads, shape.shared_heads)]
        self.norms = nn.ModuleList(nn.RMSNorm(shape.width, 1e-5) for _ in range(2))
        self.project = nn.Linear(shape.width, sum(self.heads) * self.head, bias=False)
        self.merge = nn.Linear(self.heads[0] * self.head, shape.width, bias=False)
        self.up = nn.Linear(shape.width, 2 * shape.hidden // parts, bias=False)
        self.down = nn.Linear(shape.hidden // parts, shape.width, bias=False)

    def forward(self, x: Tensor, rotary: Tensor, cache: Tensor | None = None, all_reduce: AllReduce = alone) -> Tensor:
        """With a cache, `x` is one token of each sequence, which takes the cache's last place."""
        heads = self.project(self.norms[0](x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        queries, keys, values = heads.split(self.heads, 1)
        queries, keys = (it * rotary[0] + it.roll(self.head // 2, -1) * rotary[1] for it in (queries, keys))
        if cache is not None:
            cache[0, :, :, -1:], cache[1, :, :, -1:] = keys, values
            keys, values = cache
        seen = functional.scaled_dot_product_attention(queries, keys, values, is_causal=cache is None, enable_gqa=True)
        all_reduce(attended := self.merge(seen.transpose(1, 2).flatten(2)))
        x = x + attended
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        all_reduce(mixed := self.down(functional.silu(gate) * up))
        return x + mixed


def rotary(shape: Shape) -> Tensor:
    """The cosines and the signed sines of each position's rotation."""
    half = shape.width // shape.heads // 2
    angles = torch.outer(torch.arange(float(shape.context)), 500_000 ** (-torch.arange(half) / half))
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).bfloat16()


class Transformer(nn.Module):  # type: ignore[misc]
    """The whole model, which gives its loss on predicting each next token."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.rotary = rotary(shape)
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.predict = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x, self.rotary)
        return functional.cross_entropy(self.predict(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())
