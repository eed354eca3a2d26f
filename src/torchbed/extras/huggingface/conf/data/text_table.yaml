_target_: torchbed.extras.huggingface.text_table.TextTable
path: ??? # a .csv, .tsv, .jsonl or .parquet file
val_path: null # null holds out val_fraction of the rows
test_path: null # null holds out test_fraction of the rows
text_column: text # the text, or the prompt
pair_column: null # a second text, for a classifier of pairs
label_column: auto # the class; null: none; auto: the column called label, if there is one
response_column: null # for a language model: what follows the prompt, and alone counts
messages_column: null # for a chat model: conversations; null: the column called messages, if there is no text
val_fraction: 0.1 # 0: no validation
test_fraction: 0.0 # 0: no test
split_seed: 0 # chooses the held-out rows, whatever the run's seed
folds: null # how many folds there are; null: 5
fold: null # validates on this fold, counted from 0, in place of val_fraction
group: null # a column whose rows stay in one split, such as the author
time: null # a column of dates or numbers; the latest rows are held out
independent_repeats: null # true: equal samples are independent draws, and no copies to keep in one split
date_order: null # dmy, mdy or ymd, for dates like 04/03/01; null: as the cells show
header: null # false: the first line is a row, and the columns are called 0, 1, 2 and so on
encoding: null # null: UTF-8, or what a byte-order mark says
skip_rows: 0 # lines above the header of a CSV file
quoted: true # false takes quotes in a CSV file as plain text, as GLUE's files need
batch_size: 16 # of all processes together
drop_last: false # true leaves out a last training batch that is short
