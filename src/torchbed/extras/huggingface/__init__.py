"""Fine-tuning with transformers: `model=hf_classifier` and `model=hf_causal_lm`."""

from torchbed.utils.errors import missing_packages

try:
    from torchbed.extras.huggingface.causal_lm import HFCausalLM
    from torchbed.extras.huggingface.classifier import HFClassifier
except ModuleNotFoundError as error:
    if error.name not in ("transformers", "peft"):
        raise
    raise missing_packages("huggingface") from None

__all__ = ["HFCausalLM", "HFClassifier"]
