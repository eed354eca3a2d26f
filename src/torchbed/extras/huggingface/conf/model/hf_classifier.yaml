defaults:
  - optimizer: adamw
  - scheduler: cosine
  - metrics: null
  - _self_

_target_: torchbed.extras.huggingface.HFClassifier

name: ??? # a name on the hub, or a folder from save_pretrained
max_length: null # tokens, beyond which a text is cut; null: as many as the model takes
config: {} # changes to its config.json, as in +model.config.dropout=0
lora_rank: null # trains LoRA adapters of this rank, and freezes the base model
lora_alpha: null # null: twice the rank
lora_dropout: 0.0 # on the adapters' inputs
lora_targets: null # names of layers, or [all] for every linear one; null: peft's choice

optimizer:
  lr: 5.0e-5
scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: false # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
