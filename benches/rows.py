"""One line of the benchmark's table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Literal

HEADER = "| Work | Measured | Baseline | Ratio | Target | Met |\n|---|---|---|---|---|---|"


def mean_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Encloses the true mean 95 times in 100."""
    freedom = len(samples) - 1
    # Student's t, to within 1% from six samples on.
    t = 1.96 + 2.4 / freedom + 3 / freedom**2
    reach = t * stdev(samples) / len(samples) ** 0.5
    return mean(samples) - reach, mean(samples) + reach


@dataclass(frozen=True)
class Effort:
    """How often things are repeated, and how large they are."""

    driver_rounds: int
    torch_groups: int
    gpt2_groups: int
    gpt2_rounds: int
    trace_megabytes: int
    reports: int
    censuses: int
    export_seconds: int


FULL = Effort(
    driver_rounds=5,
    torch_groups=42,
    gpt2_groups=24,
    gpt2_rounds=28,
    trace_megabytes=1000,
    reports=5,
    censuses=3,
    export_seconds=40,
)
QUICK = Effort(
    driver_rounds=3,
    torch_groups=6,
    gpt2_groups=6,
    gpt2_rounds=5,
    trace_megabytes=200,
    reports=1,
    censuses=1,
    export_seconds=15,
)


@dataclass
class Row:
    work: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    # The most that the ratio may be, or without a baseline the value.
    target: float | None = None
    # The ratio's 95% confidence interval, where the noise is as large as the target.
    interval: tuple[float, float] | None = None
    # There are too few samples to go by their mean, so only the whole interval decides.
    rough: bool = False

    @property
    def score(self) -> float:
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self) -> Literal["yes", "NO", "unsure"]:
        low, high = self.interval if self.rough and self.interval else (self.score, self.score)
        if self.target is None or high <= self.target:
            return "yes"
        return "NO" if low > self.target else "unsure"

    def __str__(self) -> str:
        def figure(value: float) -> str:
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}"

        cells = [self.work, figure(self.value), "", "", "", ""]
        if self.baseline is not None:
            cells[2:4] = f"{self.baseline_name}: {figure(self.baseline)}", f"{self.score:.3f}"
        if self.interval is not None:
            cells[3] += " ({:.3f} to {:.3f})".format(*self.interval)
        if self.target is not None:
            cells[4:] = f"≤ {self.target:g}", self.met
        return f"| {' | '.join(cells)} |"
