# Any Dataset: data=custom data.train._target_=my_module.MyDataset
_target_: torchbed.data.custom.Custom
train: null # a Dataset, an IterableDataset or a loader; or a dict of sets, whose batches arrive together
val: null # like train, or a dict of named ones; null holds out val_fraction of train
test: null # like val; null: no test
num_classes: null # null reads it from the labels
val_fraction: 0.1 # 0: no validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
folds: null # how many folds there are; null: 5
fold: null # validates on this fold, counted from 0, in place of val_fraction
group: null # an attribute of train with each sample's group, such as its patient; a group stays in one split
time: null # an attribute of train with each sample's time; the latest are held out
independent_repeats: null # true: equal samples are independent draws, and no copies to keep in one split
balanced: null # true draws each class equally often, with replacement
batch_size: 64 # of all processes together
drop_last: false # true leaves out a last training batch that is short
num_workers: 0 # processes that load; changes no result, unless the Dataset changes within an epoch
shuffle: true # the training samples, anew each epoch
collate_fn: null # from a list of samples to a batch; give its _target_ and _partial_
train_collate_fn: null # in its place for training, as MixUp needs
sample_weights: null # one for each sample of train: each epoch draws by them, with replacement
sharded: null # on several processes: whether each one's loaders and streams hold its own share, or which do: [train]
batch_sampler: null # chooses the training batches; give its _target_ and _partial_, and it gets the Dataset
ends_epoch: null # with a dict as train: the set whose end is the epoch's; null needs sets of one length
batch_factors: null # with a dict as train: another set's samples for each sample of that one, as in {unlabelled: 7}
input_keys: null # the entries of a batch that are the network's arguments; null: the main array
label_key: null # the entry that is the label; null: label, labels, target, targets or y
ignore_index: null # a label that doesn't count, beside -100
