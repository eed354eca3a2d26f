from typing import Annotated

from torch import Tensor, nn

Hidden = tuple[Tensor, Tensor]


class CharLSTM(nn.Module):
    """Scores the next token at every position."""

    def __init__(
        self,
        vocabulary_size: int,
        embedding_size: int = 32,
        hidden_size: int = 128,
        num_layers: int = 1,
        dropout: Annotated[float, "tunable"] = 0.0,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.lstm = nn.LSTM(embedding_size, hidden_size, num_layers, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, vocabulary_size)

    def forward(self, tokens: Tensor, hidden: Hidden | None = None) -> tuple[Tensor, Hidden]:
        features, state = self.lstm(self.embedding(tokens), hidden)
        return self.head(self.dropout(features)), state
