"""A decoder as today's are built: RMSNorm, rotary positions, SwiGLU, and no biases."""

from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention, silu

ROTARY_BASE = 10_000
NORM_EPS = 1e-6


class GPT(nn.Module):
    """From tokens (batch, time) to the next token's logits (batch, time, vocabulary)."""

    def __init__(
        self,
        vocabulary_size: int,
        width: int = 128,
        num_layers: int = 4,
        num_heads: int = 4,
        dropout: Annotated[float, "tunable"] = 0.0,
        token_shift: bool = False,
    ) -> None:
        super().__init__()
        if num_heads < 1 or width % (2 * num_heads):
            raise ValueError(f"width={width} is no multiple of twice num_heads={num_heads}.")
        self.head_size = width // num_heads
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.blocks = nn.ModuleList(
            Block(width, num_heads, dropout, token_shift) for _ in range(num_layers)
        )
        self.norm = nn.RMSNorm(width, NORM_EPS)
        self.head = nn.Linear(width, vocabulary_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """What differs from the layers' own. On the meta device, the trainer calls these."""
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        cos, sin = rotary_angles(tokens.shape[1], self.head_size, x)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


class Block(nn.Module):
    def __init__(self, width: int, num_heads: int, dropout: float, token_shift: bool) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, NORM_EPS)
        self.attention_shift = TokenShift(width) if token_shift else nn.Identity()
        self.attention = Attention(width, num_heads)
        self.mlp_norm = nn.RMSNorm(width, NORM_EPS)
        self.mlp_shift = TokenShift(width) if token_shift else nn.Identity()
        self.mlp = SwiGLU(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_shift(self.attention_norm(x)), cos, sin))
        return x + self.dropout(self.mlp(self.mlp_shift(self.mlp_norm(x))))


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.out.weight)  # each block starts as the identity

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Each is (batch, head, time, head size).
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        # Normalised queries and keys bound the scores, which keeps a high rate stable.
        q, k = (rotate(rms_norm(t, t.shape[-1:], eps=NORM_EPS), cos, sin) for t in (q, k))
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 3, 1) * 8  # as many weights as a plain MLP of 4 times the width
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.out = nn.Linear(hidden, width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.out(silu(gate) * value)


class TokenShift(nn.Module):
    """Blends each channel with the previous position's, as in RWKV.

    A short run then needn't spend its attention on learning to look one token back.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.share.copy_(torch.linspace(0, 1, len(self.share)))

    def forward(self, x: Tensor) -> Tensor:
        previous = pad(x[:, :-1], (0, 0, 1, 0))
        return x + self.share * (previous - x)


def rotary_angles(length: int, head_size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine by which each position turns each pair of a head's channels."""
    pairs = torch.arange(0, head_size, 2, device=like.device)
    positions = torch.arange(length, device=like.device)
    angles = positions[:, None] * ROTARY_BASE ** (-pairs / head_size)
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
