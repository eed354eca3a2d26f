"""Divides a task into units: one for each block, and the root for all other weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.blocks import Blocks
from torchbed.engine.containers import leaves
from torchbed.engine.meta import MetaInit
from torchbed.engine.parallel.fsdp.passes import Passes
from torchbed.engine.parallel.fsdp.roll_call import RollCall
from torchbed.engine.parallel.fsdp.unit import Unit, can_shard
from torchbed.engine.runtime import Runtime, can_broadcast
from torchbed.engine.shards import is_sharded, own_rows
from torchbed.utils.text import list_some


class Root(nn.Module):
    """FSDP hooks into a module's `forward`, and the task's own is for inference."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, function: Callable[[], Any]) -> list[Any]:
        """The result, and its tensors again: FSDP doesn't look into every kind of container."""
        result = function()
        return [result, [each for each in leaves(result) if isinstance(each, Tensor)]]


class ShardedTask:
    def __init__(
        self, task: nn.Module, blocks: Blocks, meta: MetaInit, mesh: Any, runtime: Runtime
    ) -> None:
        self.task, self.mesh, self.runtime = task, mesh, runtime
        self.root: Any = Root(task)
        self.blocks = _self_contained(task, blocks)
        parameters = {each for each in task.parameters() if each.is_meta and can_shard(each)}
        values = {
            each: own_rows(value, mesh).clone() if each in parameters else value
            for each, value in meta.values()
        }
        self.units, self.passes = [], Passes(runtime.device)
        for name, module in {**self.blocks, "the task": self.root}.items():
            self._fill(module, meta, values)
            self.units.append(Unit(name, module, mesh, self.passes, is_root=module is self.root))
        for part in self.root.modules():
            # transformers would see this mark, and wait for all ranks at each token it generates.
            vars(part).pop("_is_fsdp_managed_module", None)
        self.root.to(runtime.device)  # for modules that move more than their weights and buffers
        for unit in self.units:
            unit.restore_attachments()  # only now, since `to` drops them
        self.roll_call = RollCall(self.units, mesh, runtime)
        self._holders = 0  # of the root's weights
        self._gather_on_demand()
        self.run(lambda: None)  # FSDP takes the first unit that runs for the root
        self.free()

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls it with the root's weights whole, and leaves them so for a backward pass."""
        with self.undisturbed():
            return self.root(function)[0]

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A call of a module in this block doesn't shard the root's weights when it returns."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1

    def hold(self) -> None:
        """The root's weights stay whole until `release`."""
        self.run(lambda: None)
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        self.free()

    def free(self) -> None:
        """Shards the root's weights again, unless they are held."""
        if not self._holders:
            self.root.reshard()

    def describe(self) -> str:
        counts = [sum(each.numel() for each in unit.parameters) for unit in self.units]
        *copies, size = self.mesh.shape
        where = f"{size} ranks" + "".join(f" on each of {count} nodes" for count in copies)
        if not self.blocks:
            return f"Sharded over {where}, with no block: a step has all weights whole."
        return (
            f"Sharded over {where}. The blocks are {list_some(list(self.blocks), 2)}, of up to "
            f"{max(counts[:-1]):,} parameters. {counts[-1]:,} others are whole during a step."
        )

    @torch.no_grad()
    def _fill(self, module: nn.Module, meta: MetaInit, values: dict[Tensor, Tensor]) -> None:
        """Gives the next unit the main rank's weights, on the device."""
        runtime = self.runtime
        for tensor in [*module.parameters(), *module.buffers()]:
            if tensor.is_meta:
                value = values.pop(tensor).to(runtime.device)
                if value.shape != tensor.shape:  # FSDP reads only this rank's rows
                    rows, value = value, value.new_empty(tensor.shape)
                    own_rows(value, self.mesh).copy_(rows)
                meta.replace({tensor: value})
            elif not is_sharded(tensor):
                # New memory: writing to a tensor that is mapped from a file would keep a copy.
                is_received = can_broadcast(tensor) and not runtime.is_main
                source = torch.empty_like(tensor) if is_received else tensor
                tensor.data = source.to(runtime.device)
                runtime.broadcast([tensor])

    def _gather_on_demand(self) -> None:
        """For code that calls the network outside the task's steps, such as a callback."""

        def enter(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling():
                if self._holders:
                    self._holders += 1
                    self.root.unshard()  # `state_dict` shards, whoever holds them
                else:
                    self.hold()

        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            if torch.compiler.is_compiling():
                return output
            # This tells FSDP where a backward pass would begin.
            result = self.run(lambda: output) if self._holders == 1 else output
            self.release()
            return result

        own = set(self.units[-1].parameters)
        for part in self.task.modules():
            if not own.isdisjoint(part.parameters()):
                part.register_forward_pre_hook(enter, prepend=True)
                part.register_forward_hook(leave, always_call=True)


def _self_contained(task: nn.Module, blocks: Blocks) -> Blocks:
    """A weight belongs to one unit, so a block that shares one with other parts joins the root."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    in_task = uses(task)
    places = Counter(part for _, part in task.named_modules(remove_duplicate=False))
    names = {block: name for name, block in reversed(blocks.items())}  # one may be listed twice
    return {
        name: block
        for name, block in blocks.items()
        if names[block] == name
        and all(in_task[each] == count * places[block] for each, count in uses(block).items())
    }
