"""The JSON report, with the questions that scenarios ask of it."""

import json
from typing import Any

from .books import Books

Json = dict[str, Any]

COUNTED = ("contexts_opened", "allocations", "frees", "live_bytes", "peak_bytes")


class Report(Json):
    """The parsed JSON itself: `report["gpus"]` works."""

    def findings(self, id: str | None = None) -> list[Json]:
        return [finding for finding in self["findings"] if id in (None, finding["id"])]

    def finding(self, id: str) -> Json:
        """The only finding with this id."""
        found = self.findings(id)
        assert len(found) == 1, f"expected one {id}, among {json.dumps(self.findings(), indent=1)}"
        return found[0]

    @property
    def problems(self) -> list[tuple[str, str | None]]:
        """The id and cause of each error and warning, sorted. A healthy job has `[]`."""
        loud = [finding for finding in self["findings"] if finding["severity"] != "note"]
        return sorted(((finding["id"], finding.get("cause")) for finding in loud), key=str)

    @property
    def diagnosis(self) -> list[Any]:
        """All that the findings decide, without the names and sentences in which they say it."""

        def line(site: Json | None) -> int | None:
            return site["line"] if site else None

        def decided(finding: Json) -> list[Any]:
            holder = finding["holder"] or {}
            return [
                *(finding[key] for key in ("id", "cause", "severity", "gpu", "pids", "bytes")),
                *(line(finding[key]) for key in ("site", "culprit_site")),
                [holder.get(key) for key in ("through", "bytes", "stale")],
                [(remedy["id"], remedy["enough"]) for remedy in finding["remedies"]],
            ]

        return [self["run"]["outcome"], *map(decided, self["findings"])]

    def process(self, **fields: Any) -> Json:
        """The only process with these values, as in `process(rank=1)` or `process(pid=job.pid)`."""
        found = [p for p in self["processes"] if all(p[k] == v for k, v in fields.items())]
        assert len(found) == 1, f"expected one with {fields}, among {self['processes']}"
        return found[0]

    def assert_matches(self, books: Books) -> None:
        """Every process's counts and bytes on every GPU equal the books', with none left over."""
        rows = [(p["pid"], gpu) for p in self["processes"] for gpu in p["gpus"]]
        reported = {(pid, gpu["uuid"]): {key: gpu[key] for key in COUNTED} for pid, gpu in rows}
        booked = {
            (a.pid, a.uuid): {key: getattr(a, key) for key in COUNTED} for a in books.accounts
        }
        reported, booked = (
            {key: row for key, row in table.items() if any(row.values())}
            for table in (reported, booked)
        )
        assert booked, "the books are empty, so there is nothing to compare"
        assert reported == booked
