"""Real traces keep to the documented format, and those of earlier releases still open."""

import json
import re

import jsonschema

from harness import ROOT, MiB, need, wait_until

SCHEMA = json.loads((ROOT / "docs/schemas/trace.schema.json").read_text())

EVENTFUL = """
    import os, sys, time, minicuda as cuda

    kept = cuda.alloc(100 * cuda.MiB)
    cuda.free(cuda.alloc(30 * cuda.MiB))
    cuda.alloc_pinned(cuda.MiB)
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
    rare = {"heartbeat", "reparented", "note", "resume"}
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
