# Any nn.Module with one output: model=regressor model.net._target_=my_module.MyNet
defaults:
  - _self_
  - optimizer: adam
  - scheduler: none
  - metrics: null

_target_: torchbed.extras.tables.regressor.Regressor

net:
  _target_: torchbed.nets.mlp.MLP
  _partial_: true # called later, with input_shape, and num_outputs or num_classes, if it takes them

scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: true # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
