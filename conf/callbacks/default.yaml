# To add one: callbacks=[default,ema]. To drop one: ~callbacks.early_stopping
defaults:
  - model_checkpoint
  - early_stopping
  - model_summary
  - progress_bar
  - learning_rate
  - provenance
