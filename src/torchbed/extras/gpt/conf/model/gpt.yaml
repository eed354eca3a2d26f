defaults:
  - _self_
  - optimizer: adamw
  - scheduler: none
  - metrics: null

_target_: torchbed.extras.gpt.task.CausalLM

net:
  _target_: torchbed.extras.gpt.net.GPT
  _partial_: true
  width: 128 # of each token's vector
  num_layers: 4 # blocks
  num_heads: 4 # of each block's attention
  dropout: 0.0 # on what each block adds
  token_shift: false # blends each position with the one before, which helps a short run

meta_init: false # builds the net without memory, then fills one block at a time; other draws
max_new_tokens: 200 # of a sample or a continuation; 0 logs no samples
temperature: 0.8 # of those; 0 takes the likeliest token
top_k: null # draws among so many of the likeliest tokens
scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: false # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
