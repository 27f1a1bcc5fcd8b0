"""The options that size the n-gram model. Every built-in architecture's config inherits them."""

from dataclasses import dataclass

from .counts import TOKEN_BITS
from .head import RECALLED_LENGTHS

LARGEST_VOCABULARY = 2**TOKEN_BITS


@dataclass(kw_only=True)
class NgramOptions:
    vocab_size: int
    count_order: int = 0  # the longest n-gram that is counted in the training text
    count_rows: int = 2**20
    recall: int = 0  # how far back the n-gram cache reaches in the text being read
    recall_order: int = RECALLED_LENGTHS
    neural_cache: bool = False  # whether the text within `recall` is also looked up by hidden state

    def __post_init__(self) -> None:
        limits = {
            "count_rows must be above 0": self.count_rows > 0,
            "count_order must be at most 32": self.count_order <= 32,
            f"count_rows must be at most {2**27}": self.count_rows <= 2**27,
            f"recall must be at most {2**16}": self.recall <= 2**16,
            "recall_order must be from 3 to 32": RECALLED_LENGTHS <= self.recall_order <= 32,
            f"count_order needs a vocabulary of at most {LARGEST_VOCABULARY}": (
                self.count_order < 2 or self.vocab_size <= LARGEST_VOCABULARY
            ),
        }
        for message, holds in limits.items():
            if not holds:
                raise ValueError(message)

    @property
    def counts(self) -> bool:
        """Whether the options ask for an n-gram model."""
        return self.count_order > 1 or self.recall > 0
