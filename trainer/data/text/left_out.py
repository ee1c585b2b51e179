"""The chat rows that cannot be trained on, and the refusal to lose many."""

from dataclasses import dataclass, field

from trainer.errors import UsageError

MAX_LEFT_OUT = 0.05


@dataclass
class LeftOut:
    """Counts as rows are read. `first` has the location of the first row for each of the two causes."""

    rows: int = 0  # all that were read
    unanswered: int = 0
    too_long: dict[str, int] = field(default_factory=dict)  # by number of tokens, as a key of JSON
    first: dict[str, str] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return self.unanswered + sum(self.too_long.values())

    def admits(self, location: str, has_answer: bool, tokens: int, block_size: int) -> bool:
        """Counts a row, and returns whether it can be used."""
        self.rows += 1
        if not has_answer:
            self.unanswered += 1
            self.first.setdefault("unanswered", location)
        elif tokens > block_size:
            self.too_long[str(tokens)] = self.too_long.get(str(tokens), 0) + 1
            self.first.setdefault("too_long", location)
        return has_answer and tokens <= block_size

    def lines(self, block_size: int) -> list[str]:
        causes = {
            "too_long": (sum(self.too_long.values()), f"too long for data.block_size={block_size}"),
            "unanswered": (self.unanswered, "with no answer"),
        }
        return [
            f"{count:,} {'row' if count == 1 else 'rows'} {words} (first: {self.first[cause]})"
            for cause, (count, words) in causes.items()
            if count
        ]

    def check(self, source: str, block_size: int, limit: float) -> None:
        if not self.rows:
            raise UsageError(f"{source} has no row to use: it is empty.")
        if self.total < self.rows and self.total <= limit * self.rows:
            return
        lost = f"would lose {self.total:,} of its {self.rows:,} rows" if self.total < self.rows else "has no row to use"
        fix = "Give those rows an answer"
        if self.too_long:
            enough, longest = self._enough(limit), max(map(int, self.too_long))
            fix = f"data.block_size={longest} would fit all" + (f", and {enough} enough" if enough < longest else "")
        accept = f"; or accept the loss with data.max_left_out={-(-100 * self.total // self.rows) / 100:g}"
        raise UsageError(
            f"{source} {lost}: {'; '.join(self.lines(block_size))}. {fix}{accept if self.total < self.rows else ''}."
        )

    def _enough(self, limit: float) -> int:
        """The smallest block size at which the rows that are lost are within the limit."""
        lost, lengths = self.total, sorted(map(int, self.too_long))
        for length in lengths:
            lost -= self.too_long[str(length)]
            if lost <= limit * self.rows:
                return length
        return lengths[-1]
