"""What both tasks share: the model, its tokenizer, and what a checkpoint holds of them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from torch import nn

from torchbed.engine import Role, UsageError
from torchbed.extras.huggingface import loading, lora
from torchbed.extras.huggingface.export import write_model
from torchbed.tasks.configured import ConfiguredTask
from torchbed.utils.hints import Amount, ForBaseClass, Fraction, Positive
from torchbed.utils.roles import DECIDES_SCORES, SHAPES_WEIGHTS
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

FINGERPRINT = "base_fingerprint"  # in the state dict under LoRA


class Pretrained(ConfiguredTask):
    """It adds `base_model` to the spec, so a spec that has this comes from a checkpoint."""

    auto_class: ClassVar[Any]  # of transformers
    net: Any
    tokenizer: Any

    def __init__(
        self,
        name: Annotated[str, Role.PATH, Role.SCORING],
        max_length: Annotated[Positive | None, DECIDES_SCORES] = None,
        config: Mapping[str, Any] | None = None,
        lora_rank: Annotated[Positive | None, SHAPES_WEIGHTS] = None,
        lora_alpha: Annotated[Amount | None, SHAPES_WEIGHTS] = None,
        lora_dropout: Fraction = 0.0,
        lora_targets: Annotated[Sequence[str] | None, SHAPES_WEIGHTS] = None,
        **optimization: ForBaseClass,
    ) -> None:
        super().__init__(**optimization)
        if not lora_rank and (lora_alpha or lora_dropout or lora_targets):
            raise UsageError("LoRA's settings need a rank, such as model.lora_rank=8.")
        self.name, self.asked_length, self.overrides = str(name), max_length, config or {}
        self.lora_rank, self.lora_options = lora_rank, (lora_alpha, lora_dropout, lora_targets)
        self._base_names: list[str] = []

    @property
    def base_weights(self) -> dict[str, nn.Parameter]:
        """Those that checkpoints leave out. Looked up each time, since FSDP replaces them."""
        named = dict(self.named_parameters(remove_duplicate=False)) if self._base_names else {}
        return {name: named[name] for name in self._base_names}

    def configure(self, config: Any) -> None:
        """Fits the model's config and `self.tokenizer` to the task, before the network is built."""

    def check_fit(self) -> None:
        """Tries a new model, in eval mode."""

    def head(self) -> list[nn.Parameter]:
        """What trains whole under LoRA, beside the weights that are new."""
        return []

    def setup(self) -> None:
        if "input_shape" in self.spec:
            raise UsageError("This model tokenises texts itself: data=text_table data.path=FILE")
        super().setup()
        stored = self.spec.get("base_model")
        with loading.quietly(), loading.explaining(self.name):
            new_weights = self._load_stored(stored) if stored else self._load_new()
        if not stored:
            self.spec = {**self.spec, "base_model": {"name": self.name, "files": self._pack()}}
            with torch.no_grad():
                self.check_fit()
            new = list_some(new_weights, 6) or "none"
            log.info("Loaded %s. New weights: %s.", printable(self.name), new)
        if self.lora_rank:
            fingerprint = self._add_lora(self.lora_rank, new_weights)
            self.spec["base_model"].setdefault("fingerprint", fingerprint)
            self._check_base(fingerprint)
        self.net.train()  # the library leaves it in eval mode

    @property
    def input_device(self) -> torch.device:
        return self.net.get_input_embeddings().weight.device

    def export_to(self, folder: Path) -> list[str]:
        """A folder for `from_pretrained`. This merges the task's adapters into its weights."""
        write_model(self.auto_class, self.net, self.tokenizer, self.max_length, folder / "model")
        return ["model"]

    def state_dict(self, *args: Any, **options: Any) -> Any:
        state, prefix = super().state_dict(*args, **options), options.get("prefix", "")
        if self._base_names:
            if unfrozen := [name for name, x in self.base_weights.items() if x.requires_grad]:
                raise UsageError(
                    f"{list_some(unfrozen, 1)} of the base model would train, but a LoRA "
                    "checkpoint doesn't hold it. Keep it frozen, or drop model.lora_rank."
                )
            for name in self._base_names:
                del state[prefix + name]
            fingerprint = bytes.fromhex(self.spec["base_model"]["fingerprint"])
            state[prefix + FINGERPRINT] = torch.tensor([*fingerprint], dtype=torch.uint8)
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if self._base_names:
            state_dict = {**self.base_weights, **state_dict}
            if FINGERPRINT in state_dict:  # `weights_path` brings weights without their spec
                self._check_base(bytes(state_dict.pop(FINGERPRINT).tolist()).hex())
        self._check_ties(state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_new(self) -> list[str]:
        config = self._prepare(self.name, self.name)
        self.net, new_weights = loading.load_pretrained(self.auto_class, self.name, config)
        return new_weights

    def _load_stored(self, stored: Mapping[str, Any]) -> list[str]:
        """Without LoRA the checkpoint has it all, and the hub isn't asked."""
        if not self.lora_rank and Path(self.name).name != Path(stored["name"]).name:
            raise UsageError(
                f"model.name={self.name}, but the checkpoint's weights come from "
                f"{stored['name']}. Leave it out, or start a new run."
            )
        with loading.unpacked(stored["files"]) as folder:
            config = self._prepare(folder, self.name if self.lora_rank else folder)
            if not self.lora_rank:
                self.net = loading.build_untrained(self.auto_class, folder, config)
                return []
        self.net, new_weights = loading.load_pretrained(self.auto_class, self.name, config)
        return new_weights

    def _prepare(self, config_source: str, tokenizer_source: str) -> Any:
        """Sets up the tokenizer, and returns the model's config."""
        config = loading.load_config(config_source, self.overrides)
        self.tokenizer = loading.load_tokenizer(tokenizer_source)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        longest = int(min(self.tokenizer.model_max_length, positions if positions > 0 else 10**9))
        if (self.asked_length or 0) > longest:
            raise UsageError(
                f"model.max_length={self.asked_length}: the model or its tokenizer takes {longest}."
            )
        self.max_length = self.asked_length or longest
        self.configure(config)
        return config

    def _pack(self) -> dict[str, str]:
        parts = [self.net.config]
        if not self.lora_rank:  # else the base model is needed anyway, and brings the rest
            parts.append(self.tokenizer)
            if self.net.can_generate():
                parts.append(self.net.generation_config)
        return loading.pack(*parts)

    def _add_lora(self, rank: int, new_weights: list[str]) -> str:
        """Returns the base model's fingerprint."""
        named = self.net.named_parameters(remove_duplicate=False)
        whole = [*self.head(), *(parameter for name, parameter in named if name in new_weights)]
        self.net = lora.add_lora(self.net, rank, *self.lora_options, whole)
        named = self.net.named_parameters("net", remove_duplicate=False)
        self._base_names = [name for name, each in named if not each.requires_grad]
        return lora.fingerprint(set(self.base_weights.values()), self.tokenizer)

    def _check_ties(self, state_dict: Mapping[str, Any]) -> None:
        """Of two values for one parameter, torch would silently keep the last."""
        first_names: dict[nn.Parameter, str] = {}
        for name, parameter in self.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(parameter, name)
            has_both = first != name and first in state_dict and name in state_dict
            if has_both and not torch.equal(state_dict[first], state_dict[name]):
                raise UsageError(
                    f"The model ties {name} to {first}, but the weights have other values for "
                    "each. Add +model.config.tie_word_embeddings=false"
                )

    def _check_base(self, fingerprint: str) -> None:
        if fingerprint != self.spec["base_model"]["fingerprint"]:
            raise UsageError(
                f"model.name={self.name} is not the base model that the checkpoint's adapters were "
                "trained on: its weights or its tokenizer differ. Set model.name to a copy of "
                "that one, which the run's config.yaml names."
            )
