defaults:
  - _self_
  - optimizer: adam
  - scheduler: none
  - metrics: null

_target_: torchbed.extras.char_lstm.task.LanguageModel

net:
  _target_: torchbed.extras.char_lstm.net.CharLSTM
  _partial_: true
  embedding_size: 32 # per character
  hidden_size: 128 # per layer
  num_layers: 1 # stacked
  dropout: 0.0 # before the head

scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: true # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
