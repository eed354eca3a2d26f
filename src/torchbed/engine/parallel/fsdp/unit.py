"""A unit: the weights that FSDP gathers together, for one module's forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import fully_shard

from torchbed.engine.containers import leaves, map_leaves
from torchbed.engine.modules import inside_out
from torchbed.engine.parallel.fsdp.passes import Passes, next_number
from torchbed.engine.replaced import Attachments, retire, run_hooks
from torchbed.engine.shards import is_sharded, local, own_rows, rows_per_rank
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some


def can_shard(parameter: Tensor) -> bool:
    """The others stay whole on every rank."""
    return parameter.ndim > 0 and parameter.numel() > 0 and parameter.is_floating_point()


class Unit:
    """During its module's pass, FSDP replaces each parameter with a whole copy."""

    def __init__(self, name: str, module: Any, mesh: Any, passes: Passes, is_root: bool) -> None:
        self.name, self.module, self.mesh, self._passes = name, module, mesh, passes
        self._is_root, self.finds_unused = is_root, False
        self.used: set[Tensor] = set()  # the parameters that this rank has gradients for
        places: dict[Tensor, tuple[nn.Module, str]] = {}  # in the order of FSDP's buffers
        for part in inside_out(module):
            for attribute, parameter in part.named_parameters(recurse=False):
                if can_shard(parameter) and not is_sharded(parameter):
                    parameter.data = parameter.data.contiguous()
                    places.setdefault(parameter, (part, attribute))
        ignored = {each for each in module.parameters() if not can_shard(each)}
        # The root's backward pass is next, so it stays whole until then.
        fully_shard(module, mesh=mesh, ignored_params=ignored, reshard_after_forward=not is_root)
        self._attachments = [*map(Attachments.of, places)]
        for old in places:
            retire(old)
        self._places = list(places.values())
        self.parameters = self._present()
        self._copies: list[tuple[Tensor, Tensor]] = []  # each with an alias of FSDP's memory
        self._watched: set[Tensor] = set()
        self._is_layout_checked = False
        self._start = 0  # autograd's sequence number when the present pass began
        self._were_trained: list[bool] = []  # the copies' `requires_grad` at that time
        # Both run while the copies are in place.
        module.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        module.register_forward_hook(torch.compiler.disable(self._after_forward), prepend=True)

    def restore_attachments(self) -> None:
        for parameter, attachments in zip(self.parameters, self._attachments, strict=True):
            attachments.put_on(parameter)

    def trained(self) -> list[Tensor]:
        return [each for each in self.parameters if each.requires_grad]

    def flat_weights(self) -> Tensor:
        """What this rank adds to a gather, laid out as FSDP does it."""
        parts = []
        for parameter in self.parameters:
            own = local(parameter).detach().flatten()
            parts += [own, own.new_zeros(self._room(parameter) - len(own))]
        is_mixed = len({each.dtype for each in parts}) > 1
        return torch.cat([each.view(torch.uint8) for each in parts] if is_mixed else parts)

    def flat_zeros(self) -> Tensor:
        """What this rank gets of a reduction, laid out likewise."""
        trained = self.trained()
        return local(trained[0]).new_zeros(sum(map(self._room, trained)))

    def add_gradients(self, flat: Tensor) -> None:
        trained = self.trained()
        for parameter, part in zip(trained, flat.split([*map(self._room, trained)]), strict=True):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            own = local(parameter.grad)
            own += part[: own.numel()].view_as(own)

    def check_gather(self, own: Tensor) -> None:
        """torch doesn't promise that layout."""
        if not self._is_layout_checked:
            self._is_layout_checked = True
            if not torch.equal(own.view(torch.uint8), self.flat_weights().view(torch.uint8)):
                raise UsageError(
                    f"torch {torch.__version__} lays out the weights of {self.name} in an unknown "
                    "way. For trainer=fsdp, install the version in constraints.txt."
                )

    def check_gradients(self, own: Tensor) -> None:
        """FSDP leaves out what has no gradient, so the ranks would add up different weights'."""
        if len(own) != sum(map(self._room, self.trained())):
            names = {each: name for name, each in self.module.named_parameters()}
            unused = [names.get(each, "?") for each in self.trained() if each not in self.used]
            raise UsageError(
                f"The loss leaves parameters of {self.name} unused "
                f"({list_some(unused) or 'in one batch'}). Freeze those, or set "
                "trainer.find_unused_parameters=true."
            )

    def _room(self, parameter: Tensor) -> int:
        return rows_per_rank(parameter, self.mesh) * parameter.shape[1:].numel()

    def _present(self) -> list[Tensor]:
        return [getattr(*place) for place in self._places]

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if not self._copies:  # FSDP keeps them, and only frees their memory
            self._copies = [(copy, copy.data) for copy in self._present()]
            for (copy, _), attachments in zip(self._copies, self._attachments, strict=True):
                vars(copy).update(attachments.attributes)
        self._watch_gradients()
        self._start = next_number()

    def _watch_gradients(self) -> None:
        self._were_trained = [copy.requires_grad for copy, _ in self._copies]
        for parameter, (copy, _) in zip(self.parameters, self._copies, strict=True):
            if copy.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                copy.register_hook(partial(run_hooks, parameter))
                copy.register_post_accumulate_grad_hook(lambda _, p=parameter: self.used.add(p))

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._keep_changes()
        self._keep_freezing()
        tensors = [each for each in leaves(output) if isinstance(each, Tensor)]
        if any(map(_is_borrowed, tensors)):
            output = map_leaves(lambda x: x.clone() if _is_borrowed(x) else x, output)
            tensors = [each for each in leaves(output) if isinstance(each, Tensor)]
        if not self._is_root:
            tensors += self._passes.end(module, self._start)
        if self.finds_unused and (tracked := [each for each in tensors if each.requires_grad]):
            register_multi_grad_hook(tracked, self._start_from_zeros, mode="any")
        return output

    @torch.no_grad()
    def _keep_changes(self) -> None:
        """A pass may write to weights, as to a teacher's or a codebook, but FSDP drops the copy."""
        for parameter, (copy, memory) in zip(self.parameters, self._copies, strict=True):
            if not memory.untyped_storage().size():  # the pass has called `state_dict`
                return
            if copy.data_ptr() != memory.data_ptr():  # it has assigned to `.data`
                copy.data = memory.copy_(copy)
            local(parameter).copy_(own_rows(memory, self.mesh))

    def _keep_freezing(self) -> None:
        """A pass that freezes or unfreezes weights does so only to their copies."""
        if (trained := [copy.requires_grad for copy, _ in self._copies]) != self._were_trained:
            for parameter, is_trained in zip(self.parameters, trained, strict=True):
                parameter.requires_grad_(is_trained)
            self._watch_gradients()

    def _start_from_zeros(self, _: Any) -> None:
        for copy, _ in self._copies:
            if copy.requires_grad and copy.grad is None:
                copy.grad = copy.new_zeros(copy.shape)


def _is_borrowed(value: Any) -> bool:
    """FSDP frees a weight's memory, and a change in place drops the hook that it puts on a view."""
    # Nothing public says whether a tensor is a view.
    return isinstance(value, nn.Parameter) or getattr(value, "_base", None) is not None
