"""Calls `fully_shard` on each block, and on a root that takes all other weights."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.containers import leaves
from torchbed.engine.runtime import Runtime, can_broadcast
from torchbed.engine.shards import is_sharded, whole
from torchbed.extras.fsdp.order import Event, OrderCheck
from torchbed.extras.fsdp.reading import locking
from torchbed.extras.fsdp.tensors import own_rows, shard_like
from torchbed.extras.fsdp.unit import Step, Unit, can_shard
from torchbed.extras.large_models.blocks import Blocks
from torchbed.extras.large_models.meta import MetaInit, inside_out
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some

_CALL = Event(
    "calls the network",
    "Call it equally often on every rank: not under context.is_main, and not until a random end "
    "token, except in on_evaluate, where the ranks draw alike",
)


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
        self.order, self.step = OrderCheck(runtime), Step()
        self.blocks = _self_contained(task, blocks)
        self.units: list[Unit] = []
        self._shard(meta)
        self._users = 0  # how many `root_in_use` blocks are open
        self._calls: list[AbstractContextManager[Any]] = []  # open calls from outside the steps
        self._gather_on_demand()
        task.register_load_state_dict_pre_hook(_shard_loaded_weights)
        with self.root_in_use():
            self.run(lambda: None)  # FSDP takes the first unit that runs for the root.

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls it as the root's forward pass."""
        return self.root(function)[0]

    def run_training(self, step: Callable[[], Any]) -> Any:
        """Like `run`. Afterwards, `self.step.zeros` has what must be added to the loss."""
        self.step.is_training, self.step.zeros = True, []
        try:
            return self.run(lambda: self._locked(step))
        finally:
            self.step.is_training = False

    def prefetch_for_backward(self) -> None:
        """Starts to gather the block that ran last. The root's zero comes after that block's."""
        if len(self.step.zeros) > 1:
            self.step.zeros[-2][0].unshard(async_op=True)

    @contextmanager
    def stepping(self, kind: Hashable) -> Iterator[None]:
        """Encloses a step that all ranks run, with its backward pass."""
        self.step.is_open = True
        try:
            with self.order.section(kind), self.root_in_use():
                yield
        finally:
            self.step.is_open = False

    def find_unused(self, is_wanted: bool) -> None:
        """Has FSDP send zeros for the weights that a rank didn't use."""
        self.step.finds_unused = is_wanted
        if hasattr(self.root, "set_reduce_scatter_unused_params"):
            self.root.set_reduce_scatter_unused_params(is_wanted)
        elif is_wanted:
            raise UsageError(
                f"Under trainer=fsdp, torch {torch.__version__} can't do find_unused_parameters. "
                "Install the version in constraints.txt."
            )

    @contextmanager
    def root_in_use(self) -> Iterator[None]:
        """The root's weights are not sharded again before the outermost such block ends."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.root.reshard()

    def describe(self) -> str:
        *copies, size = self.mesh.shape
        where = f"{size} ranks" + "".join(f" on each of {count} nodes" for count in copies)
        if not self.blocks:
            return f"Sharded over {where}, with no block: a step has all weights whole."
        largest = max(sum(x.numel() for x in each.parameters()) for each in self.blocks.values())
        others = sum(each.numel() for each in self.units[-1].parameters)
        return (
            f"Sharded over {where}. The blocks are {list_some(list(self.blocks), 2)}, of up to "
            f"{largest:,} parameters. {others:,} others are whole during a step."
        )

    def _locked(self, step: Callable[[], Any]) -> Any:
        with locking([each for unit in self.units for each in unit.parameters]):
            return step()

    def _shard(self, meta: MetaInit) -> None:
        task, mesh, dtype = self.task, self.mesh, self.runtime.autocast_dtype
        parameters = {each for each in task.parameters() if each.is_meta and can_shard(each)}
        values = {
            each: own_rows(value, mesh).clone() if each in parameters else value
            for each, value in meta.values()
        }
        for part in task.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN would move the weights out of FSDP's memory.
                vars(part)["flatten_parameters"] = _do_nothing
        kept = _self_contained(task, _needing_32_bits(task, mesh.device_type) if dtype else {})
        in_32_bits = {part for module in kept.values() for part in module.modules()}
        names = {module: name for name, module in (*kept.items(), *self.blocks.items())}
        names[self.root] = "the part outside the blocks"
        for module in filter(names.__contains__, inside_out(self.root)):
            self._fill(module, meta, values)
            own = None if module in in_32_bits else dtype
            unit = Unit(
                names[module], module, mesh, own, self.order, self.step, module is self.root
            )
            self.units.append(unit)
        self.root.to(self.runtime.device)  # Some modules move more than weights and buffers.
        for unit in self.units:
            unit.restore_attributes()  # This comes last, since `to` drops them.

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
        inner = {part for block in self.blocks.values() for part in block.modules()}
        for part in self.task.modules():
            is_outer = part not in inner or part in self.blocks.values()
            if is_outer and any(map(is_sharded, part.parameters())):
                part.register_forward_pre_hook(self._start_call, prepend=True)
                part.register_forward_hook(self._end_call, always_call=True)

    def _start_call(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.step.is_open:
            return
        self._calls.append(call := ExitStack())
        if len(self._calls) == 1:
            self.order.note(_CALL)
            call.enter_context(self.order.section(module))
            call.enter_context(self.root_in_use())
            call.enter_context(self.runtime.autocast())  # The weights may arrive in 16 bits.
            self.root.unshard()

    def _end_call(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or self.step.is_open:
            return output
        with self._calls.pop():
            if self._calls:
                return output
            if output is None:  # The call has raised, and its caller may go on.
                self._recover()
                return None
            return self.run(lambda: output)  # This tells FSDP where a backward pass would begin.

    def _recover(self) -> None:
        for unit in self.units:
            unit.module.reshard()
        if hasattr(self.root, "reset_iter_state"):  # Older torch lacks it.
            self.root.reset_iter_state()


def _do_nothing() -> None: ...


def _shard_loaded_weights(task: nn.Module, weights: dict[str, Any], *_: Any) -> None:
    """Lets `load_state_dict` take whole tensors, as a checkpoint of format 1 has."""
    for name, own in task.state_dict().items():
        if isinstance(value := weights.get(name), Tensor):
            weights[name] = shard_like(value, own) if is_sharded(own) else whole(value)


def _needing_32_bits(task: nn.Module, device_type: str) -> Blocks:
    """The modules that ask for it, and those whose kernels refuse 16 bits beside 32."""
    marks = ("running_mean", "parametrizations", "weight_orig")  # BatchNorm, and spectral norms
    kinds = (nn.LayerNorm, nn.GroupNorm) if device_type == "cpu" else ()

    def needs_them(part: nn.Module) -> bool:
        is_known = isinstance(part, kinds) or any(hasattr(part, mark) for mark in marks)
        return getattr(part, "keeps_32_bits", is_known) and any(map(can_shard, part.parameters()))

    return {name: part for name, part in task.named_modules() if name and needs_them(part)}


def _self_contained(task: nn.Module, blocks: Blocks) -> Blocks:
    """A weight belongs to one unit, so a block that shares one with other parts joins the root."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    in_task = uses(task)
    places = Counter(part for _, part in task.named_modules(remove_duplicate=False))
    names = {block: name for name, block in reversed(blocks.items())}  # One may be listed twice.
    return {
        name: block
        for name, block in blocks.items()
        if names[block] == name
        and all(in_task[each] == count * places[block] for each, count in uses(block).items())
    }
