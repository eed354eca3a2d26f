"""Any of timm's networks as a backbone, below a new linear head."""

import difflib
import logging
from fnmatch import fnmatch
from typing import Annotated, Any

from torch import Tensor, nn

from torchbed.utils.errors import UsageError, missing_packages

try:
    import timm
except ImportError:
    raise missing_packages("timm") from None


class TimmNet(nn.Module):
    """`options` go to `timm.create_model`, such as `drop_path_rate`."""

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        num_classes: int,
        name: str = "resnet18",
        pretrained: Annotated[bool | None, "pretrained"] = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if "checkpoint_path" in options:  # every evaluation would need that file again
            raise UsageError("In place of model.net.checkpoint_path, set weights_path.")
        if "in_chans" in options:
            raise UsageError("The data sets in_chans. To change it, use a transform: v2.Grayscale")
        name, config = _look_up(name)
        if config.fixed_input_size:  # timm resamples the position embedding
            options = {"img_size": tuple(input_shape[1:]), **options}
        if pretrained and not config.has_weights:
            raise UsageError(f"timm has no weights for {name}. Set model.net.pretrained=false.")
        for library in ("httpx", "httpx2"):  # they log each request to the hub
            logging.getLogger(library).setLevel(logging.WARNING)
        try:
            self.backbone = timm.create_model(
                name, bool(pretrained), num_classes=0, in_chans=input_shape[0], **options
            )
        except OSError as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"Could not fetch the weights of {name}: {reason} If you have their file, set "
                "model.net.pretrained=false weights_path=FILE."
            ) from error
        width = getattr(self.backbone, "head_hidden_size", None) or self.backbone.num_features
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def undecayed_parameters(self) -> list[nn.Parameter]:
        """Those that timm keeps weight decay off, such as position embeddings."""
        patterns = ["*.bias", *getattr(self.backbone, "no_weight_decay", set)()]
        named = self.backbone.named_parameters()
        return [x for name, x in named if any(fnmatch(name, pattern) for pattern in patterns)]

    def use_sync_batchnorm(self) -> None:
        """For `trainer.sync_batchnorm`. Many of timm's BatchNorm layers hold an activation."""
        for name, part in list(self.backbone.named_modules()):
            if type(part) is timm.layers.BatchNormAct2d:  # timm too would simplify other classes.
                self.backbone.set_submodule(name, timm.layers.convert_sync_batchnorm(part))

    @staticmethod
    def data_needs(name: str = "resnet18", **others: Any) -> dict[str, Any]:
        """The preprocessing that the weights were trained with."""
        config = _look_up(name)[1]
        return {
            "mean": list(config.mean),
            "std": list(config.std),
            "size": list(config.input_size[1:]),
            "resizing": {
                "crop_fraction": config.crop_pct,
                "interpolation": config.interpolation,
                "squashes": config.crop_mode == "squash",
            },
        }


def _look_up(name: str) -> tuple[str, Any]:
    """Only in timm's own list: a name that the hub has to explain couldn't be built offline."""
    name = str(name).removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if ":" in name or "/" in name:
        raise UsageError(
            f"model.net.name={name} is not in timm's own list. Name its architecture, and give "
            "its file: model.net.pretrained=false weights_path=FILE"
        )
    architecture = name.partition(".")[0]
    tagged = timm.list_pretrained(f"{architecture}.*")
    if not timm.is_model(architecture) or ("." in name and name not in tagged):
        near = difflib.get_close_matches(name, tagged or timm.list_models(), cutoff=0)
        raise UsageError(f"model.net.name={name} is none of timm's. Nearest: {', '.join(near)}")
    return name, timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
