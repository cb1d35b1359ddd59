"""One line of the benchmark's table."""

from dataclasses import dataclass

HEADER = "| Work | Measured | Baseline | Ratio | Target | Met |\n|---|---|---|---|---|---|"


@dataclass
class Row:
    work: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    # The most that the ratio may be, or without a baseline the value.
    target: float | None = None

    @property
    def score(self) -> float:
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def missed(self) -> bool:
        return self.target is not None and self.score > self.target

    def __str__(self) -> str:
        def figure(value: float) -> str:
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}"

        cells = [self.work, figure(self.value), "", "", "", ""]
        if self.baseline is not None:
            cells[2:4] = f"{self.baseline_name}: {figure(self.baseline)}", f"{self.score:.3f}"
        if self.target is not None:
            cells[4:] = f"≤ {self.target:g}", "NO" if self.missed else "yes"
        return f"| {' | '.join(cells)} |"
