"""The DuckDB queries of docs/clusters.md, run as they stand on the traces of a recorded job."""

import json
import re

from harness import ROOT, need

JOB = """
    import os, signal, minicuda as cuda
    rank = int(os.environ["RANK"])
    if rank == 3:
        cuda.alloc(cuda.MiB)
    cuda.set_device(rank % 2)
    cuda.free(cuda.alloc((rank + 1) * cuda.GiB))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
"""

CLIENT = """
    import json, sys, duckdb
    settings = {"autoinstall_known_extensions": False, "threads": 2}
    database = duckdb.connect(config=settings)
    print(json.dumps([database.execute(query).fetchall() for query in sys.argv[1:]]))
"""


def test_the_manuals_queries_give_the_right_answers(node):
    script, nodes = node.script(JOB), [node.peer(), node.peer()]
    for rank in range(4):
        each = nodes[rank // 2]
        env = {"RANK": rank, "GPUWATCH_DIR": node.trace_dir / each.dir.name}
        each.python(script, env=env, status=None)
    with node.trace_files()[1].open("a") as killed:
        killed.write('{"ev":"sample","t":9')

    queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    client = node.python(CLIENT, *queries, record=False, env={"PYTHONPATH": need("duckdb")})
    _views, several_gpus, fullest = json.loads(client.stdout)
    assert several_gpus == [["node2", 3, sorted([nodes[1].uuid(0), nodes[1].uuid(1)])]]
    assert fullest == [[f"node{rank // 2 + 1}", rank, (rank + 1) * 1024] for rank in (3, 2, 1, 0)]
