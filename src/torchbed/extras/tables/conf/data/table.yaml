_target_: torchbed.extras.tables.data.Table
path: ??? # a .csv, .tsv, .jsonl or .parquet file
target: ??? # the column to predict
test_path: null # null holds out test_fraction of the rows
regression: null # whether the target is a number; null: as the task says, else classes
ignore: [] # columns that are no features
categorical: [] # columns of categories, whatever they look like
numeric: [] # columns of numbers, whatever they look like
max_categories: 100 # of one column; rarer ones share a row of zeros
group: null # a column whose rows stay in one split, such as the patient
time: null # a column of dates or numbers; the latest rows are held out
independent_repeats: null # true: equal samples are independent draws, and no copies to keep in one split
test_fraction: 0.15 # 0: no test
val_fraction: 0.15 # of the other rows; 0: no validation
split_seed: 0 # chooses the held-out rows, whatever the run's seed
folds: null # how many folds there are; null: 5
fold: null # validates on this fold, counted from 0, in place of val_fraction
balanced: null # true draws each class equally often, with replacement
missing: [] # further texts and numbers that mean "no value", such as [unknown,-999]
decimal: null # point or comma; null: as the cells show
date_order: null # dmy, mdy or ymd, for dates like 04/03/01; null: as the cells show
header: null # false: the first line is a row, and the columns are called 0, 1, 2 and so on
encoding: null # null: UTF-8, or what a byte-order mark says
skip_rows: null # lines above the header of a CSV file; null finds the header by its names
quoted: true # false takes quotes in a CSV file as plain text
batch_size: 64 # of all processes together
drop_last: false # true leaves out a last training batch that is short
