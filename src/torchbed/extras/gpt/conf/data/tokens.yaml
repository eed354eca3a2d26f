_target_: torchbed.extras.gpt.tokens.Tokens
path: ??? # a .bin or .npy file of token ids, or a folder of them
tokenizer: null # a tokenizer.json or a hub name, for samples and prompts; null: those are ids
vocabulary_size: null # null: the tokenizer's
dtype: null # of .bin files: uint8, uint16, uint32, int32 or int64; null: uint16
sequence_length: 256 # tokens per sample
val_fraction: 0.01 # of the tokens, before the test part, unless a file is named val
test_fraction: 0.0 # of the tokens, from their end, unless a file is named test
batch_size: 32 # of all processes together
drop_last: false # true leaves out a last training batch that is short
num_workers: 0 # processes that load; never changes a result
