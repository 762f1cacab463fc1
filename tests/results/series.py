"""Made-up histories, and how often a change in them is found. Run it to print the figures."""

import numpy as np

from vhil.results.change_points import find_shifts
from vhil.results.trends import RULES

NIGHTS = 30
# The spread between nights, and how often one is 1.3 to 2 times as high as the rest.
NOISE = {"time": (0.06, 0.03), "memory": (0.01, 0.0)}


def unchanged(kind, count, seed, spread=None):
    draw = np.random.default_rng(seed)
    usual, odd = NOISE[kind]
    rows = draw.normal(0, spread or usual, (count, NIGHTS))
    return rows + (draw.random(rows.shape) < odd) * np.log(draw.uniform(1.3, 2, rows.shape))


def found(kind, rows):
    return find_shifts(rows, RULES[kind], np.zeros(len(rows)))


def false_alarms(kind, count=2000, **noise):
    return np.mean([bool(each) for each in found(kind, unchanged(kind, count, 1, **noise))])


def steps_placed(kind, size, count=2000, **noise):
    """A step has at least three nights on each side."""
    nights = np.arange(count) % (NIGHTS - 5) + 3
    rows = unchanged(kind, count, 2, **noise) + np.log(size) * (
        np.arange(NIGHTS) >= nights[:, None]
    )
    return np.mean(
        [
            len(shifts) == 1
            and abs(shifts[0].at - night) <= 1
            and shifts[0].after > shifts[0].before
            for shifts, night in zip(found(kind, rows), nights, strict=True)
        ]
    )


def creeps_found(kind, count=2000, **noise):
    """4% a night, for the last 10 to 29 nights."""
    onsets = np.arange(count) % (NIGHTS - 10)
    nights = np.maximum(np.arange(NIGHTS) - onsets[:, None], 0)
    rows = unchanged(kind, count, 3, **noise) + np.log(1.04) * nights
    return np.mean([any(s.after > s.before for s in shifts) for shifts in found(kind, rows)])


if __name__ == "__main__":
    for kind, size, spreads in [
        ("time", 1.3, (0.03, 0.06, 0.08, 0.1)),
        ("memory", 1.1, (0.01, 0.02)),
    ]:
        for spread in spreads:
            noise = {"count": 10_000, "spread": spread}
            print(
                f"{kind}, spread {spread:.0%}: placed {steps_placed(kind, size, **noise):.1%}, "
                f"creeps found {creeps_found(kind, **noise):.1%}, "
                f"false alarms {false_alarms(kind, **noise):.2%}"
            )
