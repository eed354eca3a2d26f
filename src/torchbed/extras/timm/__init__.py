"""Fine-tuning of timm's pretrained networks."""
