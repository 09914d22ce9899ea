"""--environment guess: a small environment with state, and a pattern for one's own."""


class Guess:
    """The model looks for a row's `answer`, a whole number. The fewer guesses it needs, the higher its reward."""

    def reset(self, answer: int, **row: object) -> str:
        self.secret, self.guesses, self.is_found = int(answer), 0, False
        return "\nFind the number with the tool guess."

    def guess(self, number: int) -> str:
        """Says whether the secret number is higher or lower.

        Args:
            number: Your guess
        """
        if not self.is_found:
            self.guesses += 1
        if number != self.secret:
            return "higher" if self.secret > number else "lower"
        self.is_found = True
        return "right"

    def get_reward(self) -> float:
        return 0.9 ** (self.guesses - 1) if self.is_found else 0.0
