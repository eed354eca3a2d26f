"""A spectral norm keeps vectors that belong to its weight, so other weights need their own."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from torchbed.engine.shards import whole

POWER_ITERATIONS = 50


@torch.no_grad()
def with_spectral_vectors(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the vectors for those of the `weights` that are spectrally normalised."""
    names = {id(tensor): name for name, tensor in module.state_dict(keep_vars=True).items()}
    fitted: dict[str, Tensor] = {}
    for norm, weight, vectors in _spectral_norms(module):
        if (replacement := weights.get(names.get(id(weight), ""))) is not None:
            copies = {name: vector.clone() for name, vector in vectors.items()}
            _iterate(norm, whole(replacement).to(weight.device, weight.dtype), copies)
            fitted |= {names[id(vectors[name])]: vector for name, vector in copies.items()}
    return {**fitted, **weights}


def _spectral_norms(module: nn.Module) -> Iterator[tuple[Any, Any, dict[str, Tensor]]]:
    for part in module.modules():
        is_parametrized = isinstance(part, ParametrizationList) and hasattr(part, "original")
        if is_parametrized and any(hasattr(x, "n_power_iterations") for x in part.children()):
            yield part, part.original, dict(part.named_buffers())
        for hook in part._forward_pre_hooks.values():  # Nothing public lists the older kind.
            if isinstance(hook, SpectralNorm):
                vectors = {n: part.get_buffer(n) for n in (f"{hook.name}_u", f"{hook.name}_v")}
                yield hook, getattr(part, f"{hook.name}_orig"), vectors


def _iterate(norm: Any, weight: Tensor, vectors: dict[str, Tensor]) -> None:
    """Each call of a spectral norm in training mode improves its vectors in place."""
    for _ in range(POWER_ITERATIONS):
        if isinstance(norm, SpectralNorm):
            holder: Any = SimpleNamespace(**{f"{norm.name}_orig": weight}, **vectors)
            norm.compute_weight(holder, do_power_iteration=True)
        else:
            was_training = norm.training
            torch.func.functional_call(norm.train(), {"original": weight, **vectors}, ())
            norm.train(was_training)
