"""Fine-tuning with transformers: `model=hf_classifier` and `model=hf_causal_lm`."""

from torchbed.utils.errors import missing_extra

try:
    from torchbed.tasks.huggingface.causal_lm import HFCausalLM
    from torchbed.tasks.huggingface.classifier import HFClassifier
except ModuleNotFoundError as error:
    if error.name not in ("transformers", "peft"):
        raise
    raise missing_extra("huggingface") from None

__all__ = ["HFCausalLM", "HFClassifier"]
