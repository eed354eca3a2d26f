import difflib
import logging
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models

log = logging.getLogger(__name__)


class TorchvisionNet(nn.Module):
    """Any of torchvision's classifiers, for images of any size, grey or in colour."""

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        num_classes: int,
        name: str = "resnet18",
        weights: Annotated[str | None, "path", "pretrained"] = None,
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        names = models.list_models(models)
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ValueError(f"torchvision has no classifier {name}. Did you mean {nearest}?")
        options = {}
        if name in ("googlenet", "inception_v3"):  # one output, and the inputs their weights expect
            options = {"aux_logits": False, "transform_input": True, "init_weights": True}
        self.model = models.get_model(name, num_classes=num_classes, **options)
        if weights:
            self._load(name, weights)
        self.model.to(memory_format=torch.channels_last)
        self.image_size = image_size or getattr(self.model, "image_size", None)
        if not self.image_size:
            self._find_size(input_shape)

    def forward(self, images: Tensor) -> Tensor:
        if self.image_size and images.shape[2:] != (self.image_size, self.image_size):
            images = functional.interpolate(images, self.image_size, mode="bilinear")
        return self.model(images.expand(-1, 3, -1, -1))

    @torch.no_grad()
    def _find_size(self, input_shape: tuple[int, int, int]) -> None:
        """Enlarges the images only as far as the network needs it."""
        self.eval()
        for size in (None, 32, 64, 96, 224):
            self.image_size = size
            try:
                self(torch.zeros(1, *input_shape))
                break
            except (RuntimeError, AssertionError):
                continue
        if self.image_size:
            log.info("The images are resized to %d pixels for the network.", self.image_size)
        self.train()

    def _load(self, name: str, weights: str) -> None:
        known = list(models.get_model_weights(name).__members__)
        if weights in known:
            try:
                source = models.get_model(name, weights=weights).state_dict()
            except OSError as error:
                url = models.get_model_weights(name)[weights].url
                raise ValueError(
                    f"Could not download {weights} ({error}). Fetch {url} and give its path."
                ) from error
        elif Path(weights).is_file():
            source = torch.load(weights, map_location="cpu", weights_only=True)
        else:
            raise ValueError(f"{weights} is neither a file nor one of {', '.join(known)}.")
        own = self.model.state_dict()
        fitting = {
            key: source[key] for key in own if key in source and source[key].shape == own[key].shape
        }
        if 2 * len(fitting) < len(own):
            raise ValueError(f"{weights} hardly fits {name}: {len(fitting)} of {len(own)} tensors.")
        own.update(fitting)
        self.model.load_state_dict(own)
        fresh = [key for key in own if key not in fitting and "num_batches" not in key]
        log.info("Took the weights %s. Re-initialised: %s", weights, ", ".join(fresh) or "nothing")
