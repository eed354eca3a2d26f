# Each of the two networks gets an optimizer and a scheduler of its own, with these settings.
defaults:
  - _self_
  - optimizer: adam
  - scheduler: none

_target_: torchbed.extras.gan.task.GAN

generator:
  _target_: torchbed.extras.gan.nets.Generator
  _partial_: true
  hidden_size: 256 # of its two hidden layers
discriminator:
  _target_: torchbed.extras.gan.nets.Discriminator
  _partial_: true
  hidden_size: 256 # of its two hidden layers

noise_size: 32 # the generator's input
scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: true # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
