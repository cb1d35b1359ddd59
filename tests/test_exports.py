"""--format markdown and --format perfetto."""

import json
import re
from html.parser import HTMLParser

from harness import GiB, MiB, line_of
from harness.jobs import (
    HOSTILE_FUNCTION,
    HOSTILE_HOST,
    STRAY,
    small_gpus,
    starve_rank_0,
    starve_with_hostile_names,
)
from harness.terminal import extra_module


class Rendered(HTMLParser):
    """Markdown as a forge renders it, raw HTML included."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.text, self.prose, self.rows = [], "", "", []
        parser = extra_module("markdown-it", "markdown_it").MarkdownIt("commonmark")
        self.feed(parser.enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.inside = tag
        self.rows += [[]] if tag == "tr" else []
        if tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.inside = None

    def handle_data(self, data):
        self.text += data.replace("\u200b", "")
        self.prose += "" if self.inside == "code" else data
        if self.inside == "td":
            self.rows[-1][-1] += data


def test_markdown_has_the_verdict_the_line_the_fix_and_the_ledger(node):
    script = node.write("train.py", STRAY)
    starve_rank_0(small_gpus(node), script)
    page = Rendered(node.report_text("--format", "markdown"))
    assert page.text.startswith("gpuwatch: 1 error, 1 warning")
    assert f"train.py:{line_of(script, 'stray')} in restore" in page.text
    for finding in node.report()["findings"]:
        assert all(line in page.text for line in finding["fix"].splitlines())
    assert ["rank 1", "GPU 0", "stray", "128 MiB"] in [row[:3] + row[5:6] for row in page.rows]
    assert f"{1024 - 3 * 50 - 2 * 128 - 64} MiB" in [row[2] for row in page.rows if "free" in row]


def test_markdown_keeps_hostile_names_as_text(node):
    starve_with_hostile_names(node)
    markdown = node.report_text("--format", "markdown")
    page = Rendered(markdown)
    ours = "h2 h3 p strong code pre ul li details summary table thead tbody tr th td"
    assert set(page.tags) <= set(ours.split())
    assert HOSTILE_HOST in page.text
    assert HOSTILE_FUNCTION in page.text
    assert not re.search(r"@\w|#\d|://", page.prose), "a forge would link this"
    assert not re.search("[\x1b\u202e]", markdown)


def test_perfetto_follows_the_trace_event_format_and_has_the_peaks(node):
    script = node.write("train.py", STRAY)
    starve_rank_0(small_gpus(node), script)
    events = json.loads(node.report_text("--format", "perfetto"))["traceEvents"]
    tracks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    counters = {}
    for event in events:
        assert event["pid"] in tracks
        needs = {"M": set(), "C": {"ts"}, "X": {"ts", "dur"}, "i": {"ts", "s"}}[event["ph"]]
        assert event.keys() >= needs | {"name", "tid", "args"}
        if event["ph"] == "C":
            key = tracks[event["pid"]].split(" (")[0], event["name"]
            counters.setdefault(key, []).append((event["ts"], event["args"]["bytes"]))
    assert all(steps == sorted(steps) for steps in counters.values())
    peaks = {key: max(size for _, size in steps) for key, steps in counters.items()}
    assert peaks["GPU 0", "capacity"] == GiB
    assert peaks["rank 2", "GPU 0 allocated"] == 128 * MiB
    assert peaks["rank 2", "GPU 2 allocated"] == peaks["GPU 2", "allocated"] == 96 * MiB
    [refusal] = [event for event in events if event["name"] == "refusal"]
    assert tracks[refusal["pid"]].startswith("rank 0")
    assert refusal["args"]["bytes"] == 700 * MiB
    assert f"{script}:{line_of(script, 'batch')}" in refusal["args"]["stack"]
    held = [size for at, size in counters["GPU 0", "allocated"] if at <= refusal["ts"]]
    assert held[-1] == (2 * 128 + 64) * MiB


def test_lines_out_of_order_move_no_event(node):
    """Stacks and other threads' lines can be written ahead of lines that are older."""
    program = "import minicuda as cuda; cuda.alloc(cuda.MiB); cuda.alloc(99 << 30)"
    node.python(program, status=1)
    lines = node.trace()
    at = {line["ev"]: line["t"] for line in lines if line["ev"] in ("alloc", "refusal")}
    edited = []
    for line in lines:
        if line["ev"] == "refusal":
            edited.append({"ev": "heartbeat", "t": line["t"] + 500})
        edited.append({**line, "t": at["refusal"]} if line["ev"] in ("frame", "site") else line)
    node.trace_files()[0].write_text("".join(json.dumps(line) + "\n" for line in edited))
    events = json.loads(node.report_text("--format", "perfetto"))["traceEvents"]
    first = {event["name"]: event.get("ts") for event in reversed(events)}
    assert first["refusal"] == first["error[out-of-memory]"] == at["refusal"]
    held = [e["ts"] for e in events if e["name"] == "allocated" and e["args"]["bytes"] == MiB]
    assert held[0] < at["refusal"]
