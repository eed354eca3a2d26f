"""A character-level LSTM, trained with truncated backpropagation through time."""
