_target_: torchbed.extras.text.data.Text
path: null # a text file; null reads the reference text that ships with Python
encoding: null # null: UTF-8, or what a byte-order mark says
sequence_length: 128 # characters per sample
val_fraction: 0.05 # of the text, before the test part
test_fraction: 0.05 # of the text, from its end
batch_size: 32 # of all processes together
drop_last: false # true leaves out a last training batch that is short
num_workers: 0 # unused: the text stays in memory
