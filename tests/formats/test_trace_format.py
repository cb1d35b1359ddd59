"""Real traces keep to the documented format, and those of earlier releases still open."""

import json
import re

import jsonschema

from harness import ROOT, MiB, Report, need, wait_until

SCHEMA = json.loads((ROOT / "docs/schemas/trace.schema.json").read_text())
FORMATS = ROOT / "tests/formats/released"

EVENTFUL = """
    import os, sys, time, minicuda as cuda

    kept = cuda.alloc(100 * cuda.MiB)
    cuda.free(cuda.alloc(30 * cuda.MiB))
    cuda.alloc_pinned(cuda.MiB)
    cuda.ipc_export(kept)
    cuda.status("cuMemFree_v2", 12345)
    os.environ["RANK"] = "1"
    cuda.set_device(1)
    cuda.launch(10)
    if os.fork() == 0:
        os._exit(3)
    os.wait()
    try:
        cuda.alloc(1 << 40)
    except cuda.OutOfMemory:
        pass
    sys.stdin.read()
"""


def record_every_common_event(node):
    process = node.start_python(EVENTFUL, env={"GPUWATCH_GUARD": "warn"})
    wait_until(lambda: any('"ev":"idle"' in path.read_text() for path in node.trace_files()))
    process.wait()


def undocumented(value, schema):
    """The fields in `value` that `schema` does not have."""
    if "$ref" in schema:
        definition = SCHEMA["$defs"][schema["$ref"].rsplit("/", 1)[1]]
        fields = {**definition.get("properties", {}), **schema.get("properties", {})}
        return undocumented(value, {"properties": fields})
    if isinstance(value, list):
        return [name for item in value for name in undocumented(item, schema["items"])]
    if "anyOf" in schema:
        return undocumented(value, schema["anyOf"][0])
    if not isinstance(value, dict) or "properties" not in schema:
        return []
    fields = schema["properties"]
    inner = [undocumented(value[name], fields[name]) for name in value if name in fields]
    return [name for name in value if name not in fields] + [n for names in inner for n in names]


def test_every_line_matches_the_schema_and_has_no_other_fields(node):
    record_every_common_event(node)
    events = {line["properties"]["ev"]["const"]: line for line in SCHEMA["oneOf"]}
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for line in node.trace():
        validator.validate(line)
        assert undocumented(line, events[line["ev"]]) == []
    rare = {"heartbeat", "reparented", "note", "resume", "granted", "census", "fitted"}
    rare |= {"provisional", "exception"}
    assert {line["ev"] for line in node.trace()} >= events.keys() - rare


def test_the_manuals_jq_queries_answer(node):
    need("jq")
    node.python("import minicuda as cuda; cuda.set_device(2); cuda.alloc(5 * cuda.MiB)")
    page = (ROOT / "docs/trace-format.md").read_text()
    [queries] = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    answers = node.run("sh", "-ec", queries, record=False, cwd=node.trace_dir.parent).stdout
    context, [totals] = map(json.loads, answers.splitlines())
    assert (context["action"], context["gpu"], context["uuid"]) == ("open", 2, node.uuid(2))
    assert (totals["gpu"], totals["live"]) == (2, 5 * MiB)


def released(node, name):
    """The report on a trace that an earlier release wrote, with its paths and names made neutral.

    These files are never made again: a new format version adds its own.
    """
    report = Report(json.loads(node.run_report("--format=json", FORMATS / name).stdout))
    assert report["warnings"] == []
    return report


def test_a_format_1_trace_of_a_driver_client_opens_whole(node):
    # It kept 100 MiB and freed 30 MiB on GPU 0, failed an exec, and was refused 1 TiB on GPU 1.
    report = released(node, "1-driver.jsonl")
    [process] = report["processes"]
    fields = ("contexts_opened", "allocations", "frees", "live_bytes", "peak_bytes")
    figures = {gpu["ordinal"]: [gpu[field] for field in fields] for gpu in process["gpus"]}
    assert figures == {0: [1, 2, 1, 100 * MiB, 130 * MiB], 1: [1, 0, 0, 0, 0]}
    assert process["end"] == "exited"
    refusal = report.finding("out-of-memory")
    assert (refusal["cause"], refusal["bytes"]) == ("too-large", 1 << 40)
    assert refusal["site"]["line"] == 18


def test_a_format_1_trace_of_a_torchrun_job_opens_whole(node):
    # examples/optimizer-load-without-map-location, which had its torch.load on line 36.
    report = released(node, "1-pytorch.jsonl.gz")
    assert sorted(report.problems) == [
        ("out-of-memory", "other-ranks"),
        ("stray-context", "checkpoint-load"),
    ]
    stray = report.finding("stray-context")
    assert (stray["ranks"], stray["site"]["line"]) == ([1, 2], 36)
