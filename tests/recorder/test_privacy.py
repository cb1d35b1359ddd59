"""Who can read a trace, where it can be made to go, and what it holds."""

import os
import stat

import pytest

from harness import GPUWATCH, LIBRARY, REPORT

from .support import WORK, WORK_TOTALS, only_complaint, preloading, totals

SECRET = "Zq8mV3xK7pLw2NcR5tYb"
MASKED = {"GPUWATCH_ARGUMENTS": "masked"}
REFUSED = "cuda.status('cuMemAlloc_v2', bytes(8), 1 << 40)"


def test_other_users_get_no_access_whatever_the_umask(node):
    node.trace_dir = node.dir / "new/trace"

    node.python("import os\nos.umask(0)" + WORK)

    paths = [node.dir / "new", node.trace_dir, *node.trace_files()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


def test_a_report_in_a_file_is_as_private_as_the_traces(node):
    node.python(WORK)
    node.write("old", "x" * 100_000).chmod(0o666)
    job = f"{node.interpreter} {node.script(WORK)}"
    line = f"umask 0; {REPORT} -o new; {REPORT} -o old; {GPUWATCH} run --dir other -o ran -- {job}"

    node.run("sh", "-ec", line, record=False)

    for path in (node.dir / name for name in ("new", "old", "ran")):
        assert (stat.S_IMODE(path.stat().st_mode), "xxx" in path.read_text()) == (0o600, False)


@pytest.mark.parametrize("directory", ["open/link", "open/link/", "open/link/deeper"])
def test_a_symlink_that_another_user_planted_for_the_directory(node, directory):
    target, link = node.dir / "target", node.dir / "open/link"
    target.mkdir()
    link.parent.mkdir()
    link.parent.chmod(0o777)
    link.symlink_to(target)
    env = {"GPUWATCH_DIR": directory}
    if os.geteuid() == 0:
        os.lchown(link, 12345, -1)
    else:
        # Only root can give the link away, so the job is told that it is somebody else.
        source = '#include "divert.h"\nint faulty_geteuid(void) { return 12345; } DIVERT(geteuid)'
        other = node.compile(source, "-shared", "-D_GNU_SOURCE", cuda=False)
        env |= preloading(LIBRARY, other)

    job = node.python(WORK, env=env)

    assert job.stdout == "done\n"
    assert "symbolic link of another user's" in only_complaint(job)
    assert not list(target.iterdir())


def test_the_users_own_symlink_for_the_directory_is_followed(node):
    (node.dir / "scratch").mkdir()
    (node.dir / "link").symlink_to("scratch")
    node.trace_dir = node.dir / "scratch"

    node.python(WORK, env={"GPUWATCH_DIR": "link"})

    assert totals(node.trace()) == WORK_TOTALS


@pytest.mark.parametrize("target", ["precious", "absent"])
def test_a_symlink_planted_for_the_file_by_someone_who_guessed_its_name(node, target):
    planter = f"""
        #include <fcntl.h>
        #include "divert.h"
        int faulty_open64(const char *path, int flags, int mode) {{
            if (strstr(path, ".jsonl") && symlink("{node.dir / target}", path) != 0) _exit(9);
            return open64(path, flags, mode);
        }}
        DIVERT(open64)
    """
    precious = node.write("precious", "mine")
    shim = node.compile(planter, "-shared", "-D_GNU_SOURCE", cuda=False)

    job = node.python(WORK, env=preloading(LIBRARY, shim))

    assert "File exists" in only_complaint(job)
    assert (precious.read_text(), (node.dir / "absent").exists()) == ("mine", False)


def test_no_secret_from_the_environment_or_the_command_line(node):
    """The job's parent, and the process that NVML names at the refusal, have them too."""
    variables = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "SLURM_JWT", "CUDA_KEY", "NCCL_X", "ANY"]
    env = dict.fromkeys(variables, SECRET) | {"MASTER_ADDR": f"tcp://me:{SECRET}@node1"} | MASKED
    arguments = [
        "--lr=0.1", "--hf-token", SECRET, f"--api_key={SECRET}", f"logger.password={SECRET}",
        f"https://me:{SECRET}@example.org/x", f"s3://b/x?X-Amz-Signature={SECRET}",
        f'{{"secret": "{SECRET}"}}', f"Authorization: Bearer {SECRET}", f"hf_{SECRET}",
    ]  # fmt: skip
    script = node.script(WORK + REFUSED)
    shell = f'WANDB_API_KEY={SECRET} "$@"; exit'

    node.run("sh", "-c", shell, "-", node.interpreter, script, *arguments, env=env)

    text = node.trace_files()[0].read_text()
    assert SECRET not in text
    assert text.count("--lr=0.1") == 2


@pytest.mark.parametrize(
    "arguments",
    [
        [f"redis://:{SECRET}@db"],
        ["--api-key", "first", SECRET],
        ["--api-keys", SECRET],
        ["--opts", "WANDB.API_KEY", SECRET],
    ],
    ids=lambda arguments: arguments[0][:10],
)
def test_secrets_in_other_forms(node, arguments):
    node.python(WORK, *arguments, "--lr", "0.1", env=MASKED)

    assert SECRET not in node.trace_files()[0].read_text()
    assert node.trace()[0]["command"][-2:] == ["--lr", "0.1"]


def test_of_an_ancestor_only_the_program_is_kept(node):
    node.run(
        "bash", "-c", f"true --token \\\n {SECRET}; {node.interpreter} {node.script(WORK)}; exit"
    )

    assert SECRET not in node.trace_files()[0].read_text()
    assert node.trace()[0]["ancestors"][0]["command"] == ["bash"]


@pytest.mark.parametrize("value", [None, "", "safe", "maskd"])
def test_safe_arguments_hide_what_no_pattern_knows(node, value):
    script = node.script(WORK + REFUSED)
    arguments = [SECRET, f"-p{SECRET}", "--to", SECRET, f"--as={SECRET}", "--lr=0.1", "7"]
    arguments += ["-p", "314159", "--wandb", "8243975e10", "--card", "4111111111111111"]

    node.python(script, *arguments, env={"GPUWATCH_ARGUMENTS": value})

    assert SECRET not in node.trace_files()[0].read_text()
    kept = ["***", "-p***", "--to", "***", "--as=***", "--lr=0.1", "7"]
    kept += ["-p", "***", "--wandb", "***", "--card", "***"]
    assert node.trace()[0]["command"] == [str(node.interpreter), str(script), *kept]


def test_of_others_on_the_gpu_only_the_programs_name_is_kept_unless_asked(node):
    script = node.write("merger/plan.py", "import minicuda as c; c.alloc(1); print('on'); input()")
    other = node.start_python(script, "--with-acme", 4711, record=False).wait_for("on")

    def command(env):
        node.trace_dir = node.dir / f"trace{len(env)}"
        node.python(WORK + REFUSED, env=env)
        [refusal] = [line for line in node.trace() if line["ev"] == "refusal"]
        [entry] = [it for it in refusal["nvml"]["processes"] if it["pid"] == other.pid]
        return entry["local"]["command"]

    assert command({}) == [node.interpreter.name]
    assert command(MASKED) == other.command


def test_under_safe_arguments_runs_ranks_and_orphans_are_told_apart(node):
    waits = node.script("""
        import os, sys, minicuda as cuda
        cuda.alloc(cuda.MiB)
        print("ready")
        sys.stdin.read()
    """)
    line = 'exec 3<&0; "$@" cats <&3 & "$@" dogs <&3 & wait'
    both = node.start("sh", "-c", line, "-", node.interpreter, waits)
    both.wait_for("ready", 2).wait()
    node.ranks("import os, minicuda as cuda; cuda.set_device(int(os.environ['RANK']))")
    leaves = """
        import os, time, minicuda as cuda
        if os.fork() == 0:
            cuda.alloc(cuda.MiB)
            open("ready", "w")
            time.sleep(300)
        while not os.path.exists("ready"):
            time.sleep(0.01)
    """
    node.python(leaves)

    report = node.report()
    assert [run["processes"] for run in report["other_runs"]] == [4, 1, 1]
    assert report["other_runs"][0]["world_size"] == 4
    assert report.problems == [("orphan-process", None)]
