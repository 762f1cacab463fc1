"""Sequential tests of what sampling should do only on average.

Each multiplies up the likelihood ratio of one way of being wrong against being right. If the
engine is right, a weighted sum of those products is a martingale. By Ville's inequality it then
reaches 1 / FALSE_ALARM_RATE with at most that probability, however long the test runs.
"""

import math
from collections import defaultdict

import numpy as np

from .answers import Violation
from .distribution import Floats, Scores, log_total

FALSE_ALARM_RATE = 1e-9
# Each scenario opens this many bets at most, on which its share of the stake is divided.
_MOST_ALTERNATIVES = 32
_SUSPICIOUS = math.log(100)
_POWERS = {"much too flat": 0.5, "too flat": 0.8, "too sharp": 1.25, "much too sharp": 2.0}
_PARTING_RATES = (0.01, 0.2, 0.8)


class SequentialTests:
    def __init__(self) -> None:
        self.tokens = self.repeated = 0
        self.seeds: set[int] = set()
        """Those already sampled with, whose draws are no longer independent."""
        self._scenarios = 0
        self._staked = -math.inf
        self._wealth: dict[tuple[str, str], float] = {}
        self._lately: dict[tuple[str, str], float] = defaultdict(float)

    @property
    def suspicious(self) -> bool:
        """Whether the latest scenario deserves to be played again, with other seeds."""
        return max(self._lately.values(), default=0) > _SUSPICIOUS

    def next_scenario(self) -> None:
        """Bets anew, or a long right run would hide a fault that few scenarios show."""
        self._scenarios += 1
        stake = -math.log(self._scenarios * (self._scenarios + 1) * _MOST_ALTERNATIVES)
        self._staked = float(np.logaddexp(self._staked, stake))
        self._wealth = {key: float(np.logaddexp(log, stake)) for key, log in self._wealth.items()}
        self._lately.clear()

    def sampled(self, token: int, scores: Scores, raw: Scores, draft: int | None) -> None:
        self.tokens += 1
        right = scores.logprobs()
        kept = np.isfinite(right)
        for name, power in _POWERS.items():
            self._bet_on("distribution", f"are {name}", right * power, right, token)
        unprocessed = np.where(kept, (raw.values + right) / 2, -np.inf)
        self._bet_on("distribution", "ignore their settings", unprocessed, right, token)
        if draft is not None and draft >= 0 and kept[draft]:
            for name, shift in (("often", 1.0), ("seldom", -1.0)):
                shifted = right + shift * (np.arange(len(right)) == draft)
                self._bet_on("distribution", f"follow the draft too {name}", shifted, right, token)

    def sampled_beside(self, token: int, scores: Scores, siblings: int, seeded: bool) -> None:
        """`siblings` is the token of an earlier member whose answer is the same so far."""
        if (likelihood := math.exp(scores.logprobs()[siblings])) > 0:
            ratio = 0.3 + 0.7 * (token == siblings) / likelihood
            which = "a seeded" if seeded else "an unseeded"
            self._bet("independence", f"of {which} group copy one another", math.log(ratio))

    def repeated_token(self, same: bool, scores: Scores) -> None:
        """Rounding differs from batch to batch, and turns a draw no more often than this."""
        self.repeated += 1
        by_rounding = scores.limit / 3
        for rate in (rate for rate in _PARTING_RATES if rate > by_rounding):
            ratio = (1 - rate) / (1 - by_rounding) if same else rate / by_rounding
            self._bet(
                "repeatability",
                f"of a seeded request differ in about {rate:.0%} of draws",
                math.log(ratio),
            )

    def check(self) -> None:
        if self._wealth and log_total(np.array([*self._wealth.values()])) > -math.log(
            FALSE_ALARM_RATE
        ):
            rule, claim = max(self._wealth, key=self._wealth.__getitem__)
            raise Violation(rule, f"sampled tokens {claim} (p < {FALSE_ALARM_RATE:g})")

    def _bet_on(self, rule: str, claim: str, wrong: Floats, right: Floats, token: int) -> None:
        self._bet(rule, claim, wrong[token] - log_total(wrong) - right[token])

    def _bet(self, rule: str, claim: str, log_ratio: float) -> None:
        self._wealth[rule, claim] = self._wealth.get((rule, claim), self._staked) + log_ratio
        self._lately[rule, claim] += log_ratio
