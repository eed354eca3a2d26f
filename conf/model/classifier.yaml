# Any nn.Module that returns logits: model=classifier model.net._target_=my_module.MyNet
defaults:
  - _self_
  - optimizer: adam
  - scheduler: none
  - metrics: null

_target_: torchbed.tasks.classifier.Classifier

net:
  _target_: ???
  _partial_: true # called later, with input_shape and num_classes if it takes them

label_smoothing: 0.0 # of the training loss
class_weights: null # of the training loss: balanced, a list, or by name: {cat: 2}
scheduler_interval: auto # step or epoch; auto: what the scheduler's class or signature says
scheduler_monitor: null # for plateau; null: the validation loss, else the training loss
decay_norms_and_biases: true # false keeps weight decay off them
lr_scale: null # factors on the rate, by the names of parts: {net.body: 0.1}
