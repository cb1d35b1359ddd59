"""A simulated job computes garbage, so nothing that it does may reach the machine."""

import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import GPUWATCH, GiB, wait_until
from harness.sandbox import UNSHARE

from .support import CANNOT_TELL, DOES_NOT_FIT, FITS, fit, processes_with, start_fit

ON_THE_GPU = "import minicuda as cuda; cuda.alloc(cuda.GiB); cuda.launch()\n"


def job(node, source):
    return ["--gpu", "t4", "--", sys.executable, node.write("job.py", ON_THE_GPU + source)]


def contents(folder):
    return {
        path: (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def without(limit):
    """Starts gpuwatch where namespaces of this kind are switched off."""
    forbid = f'echo 0 >/proc/sys/user/max_{limit}_namespaces && exec "$@"'
    return [*UNSHARE, "sh", "-c", forbid, "sh", GPUWATCH]


def on_a_file_system_that_takes_no_overlay(node):
    """The kernel stacks file systems only two deep."""
    steps = [f"mkdir -p {node.dir}/layers", f"mount -t tmpfs layers {node.dir}/layers"]
    for level in "ab":
        upper, work = (f"{node.dir}/layers/{it}{level}" for it in "uw")
        options = f"lowerdir={node.dir}/work,upperdir={upper},workdir={work},userxattr"
        steps += [f"mkdir {upper} {work}", f"mount -t overlay layer -o {options} {node.dir}/work"]
    script = " && ".join([*steps, f"cd {node.dir}/work", 'exec "$@"'])
    return [*UNSHARE, "sh", "-c", script, "sh", GPUWATCH]


def in_a_projects_group(node):
    groups = {*os.getgroups(), *([12345] if os.geteuid() == 0 else [])} - {os.getegid()}
    if not groups:
        pytest.skip("this user has no second group")
    for path in [node.dir / "work", *(node.dir / "work").rglob("*")]:
        os.chown(path, -1, min(groups))
        path.chmod(0o2775 if path.is_dir() else 0o664)
    return [GPUWATCH]


MACHINES = {
    "namespaces": lambda node: [GPUWATCH],
    "no-user-namespaces": lambda node: without("user"),
    "no-network-namespaces": lambda node: without("net"),
    "no-overlay": on_a_file_system_that_takes_no_overlay,
    "setgid": in_a_projects_group,
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_job_sees_its_own_changes_to_files_and_nobody_else_does(node, machine):
    for name in ("log.txt", "old/log.txt", "moved.txt", "latest/weights", "best/deep/weights"):
        node.write(f"work/{name}", "precious")
    node.write("work/checkpoint.pt", "precious" * (1 << 18))
    beside, program = node.write("data/input", "precious"), MACHINES[machine](node)
    before = contents(node.dir / "work") | contents(beside.parent)
    source = f"""
import contextlib, os, pathlib, shutil
assert pathlib.Path("checkpoint.pt").read_text().startswith("precious")
assert pathlib.Path("../data/input").read_text() == "precious"
for name in ("checkpoint.pt", "new.pt", "best/deep/weights"):
    pathlib.Path(name).write_text("garbage")
    assert pathlib.Path(name).read_text() == "garbage"
print("more", file=open("log.txt", "a"))
shutil.rmtree("old")
os.rename("moved.txt", "renamed.txt")
pathlib.Path("latest").rename("previous")
assert os.listdir("previous") == ["weights"] and not os.path.exists("latest")
with contextlib.suppress(PermissionError):
    pathlib.Path("{beside}").write_text("garbage")
os.chmod("{beside}", 0)
"""
    fit(node, *job(node, source), program=program, cwd=node.dir / "work", status=FITS)

    assert contents(node.dir / "work") | contents(beside.parent) == before
    assert list((node.dir / "tmp").iterdir()) == []


@pytest.mark.parametrize("machine", ["namespaces", "no-user-namespaces"])
def test_files_in_shared_memory_reach_the_job_and_stay_as_they_are(node, machine):
    source = """
import contextlib, multiprocessing, sys
assert open(sys.argv[1] + "/batch").read() == "precious"
multiprocessing.Lock()
with contextlib.suppress(PermissionError):
    open(sys.argv[1] + "/batch", "w").write("garbage")
"""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "batch").write_text("precious")
        fit(node, *job(node, source), folder, program=MACHINES[machine](node), status=FITS)

        assert Path(folder, "batch").read_text() == "precious"


def test_every_run_gets_the_whole_of_the_piped_input(node):
    source = "import sys\nfor line in sys.stdin: cuda.alloc(int(line) * cuda.GiB)"
    running = start_fit(node, "--format", "json", *job(node, source))
    running.send("10\n20\n" + " " * 200_000 + "30")

    answer = json.loads(running.wait(DOES_NOT_FIT).stdout)["fit"]
    assert answer["needed_bytes"] // GiB == 61


STUCK_MOUNT = """
import ctypes, os, subprocess, sys
server = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={server},rootmode=40000,user_id=0,group_id=0".encode()
assert ctypes.CDLL(None).mount(b"silent", b"silent", b"fuse", 0, options) == 0
sys.exit(subprocess.call(sys.argv[1:]))
"""


def test_a_mount_that_does_not_answer_is_left_out_and_named(node):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("FUSE is not allowed here")
    (node.dir / "silent").mkdir()
    program = [*UNSHARE, sys.executable, "-c", STUCK_MOUNT, GPUWATCH]
    answer = fit(node, *job(node, ""), program=program, status=CANNOT_TELL)["fit"]

    assert "hidden from it" in answer["summary"]
    assert any(str(node.dir / "silent") in caveat for caveat in answer["caveats"])


@pytest.mark.parametrize("machine", list(MACHINES)[:3])
@pytest.mark.parametrize("flags", [[], ["--allow-network"]])
def test_the_job_reaches_no_server_unless_asked(node, flags, machine):
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        folder = os.open(node.dir, os.O_PATH)
        stack.callback(os.close, folder)
        unix.bind(f"/proc/self/fd/{folder}/tracker")
        unix.listen()
        source = f"""
import socket
for family, address in [(socket.AF_INET, {tcp.getsockname()}), (socket.AF_UNIX, "tracker")]:
    with socket.socket(family) as client:
        if client.connect_ex(address) == 0:
            client.sendall(b"POST /loss HTTP/1.0\\r\\n\\r\\nnan")
"""
        fit(node, *flags, *job(node, source), program=MACHINES[machine](node), status=FITS)

        def was_called(server):
            server.setblocking(False)
            try:
                server.accept()[0].close()
            except BlockingIOError:
                return False
            return True

        assert was_called(tcp) == bool(flags)
        # Only the newest kernels' Landlock knows of sockets that are files.
        assert machine == "no-user-namespaces" or not was_called(unix)


def test_the_job_reaches_no_other_process_and_no_device(node):
    bystander = node.start("sleep", 600, record=False)
    source = f"""
import contextlib, os, signal
with contextlib.suppress(ProcessLookupError):
    os.kill({bystander.pid}, signal.SIGTERM)
harmless = "fd full null ptmx pts random shm stderr stdin stdout urandom zero"
assert sorted(os.listdir("/dev")) == harmless.split()
"""
    fit(node, *job(node, source), status=FITS)

    assert bystander.returncode is None


def test_the_job_cannot_fill_the_disk(node):
    source = "open('checkpoint.pt', 'wb').write(bytes(64 << 20))"
    answer = fit(node, "--scratch", "16MiB", *job(node, source), status=CANNOT_TELL)["fit"]

    assert any("--scratch" in caveat for caveat in answer["caveats"])


DAEMON = """
import os, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print("started", flush=True)
        time.sleep(600)
    os._exit(0)
"""


@pytest.mark.parametrize("flags", [[], ["--no-sandbox"]])
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(node, flags, ending):
    words = job(node, DAEMON + ("time.sleep(600)" if ending else "time.sleep(0.1)"))
    running = start_fit(node, "--verbose", *flags, *words)
    wait_until(lambda: "started" in running.stderr, "the daemon")
    if ending:
        assert len(processes_with(words[-1])) >= 3
        assert running.kill(ending).returncode == -ending
    else:
        running.wait(None)

    if ending == signal.SIGKILL:
        wait_until(lambda: not processes_with(words[-1]), "the job's end")
    else:
        assert processes_with(words[-1]) == []
        assert list((node.dir / "tmp").iterdir()) == []


# A process can be under sixteen of Landlock's rule sets, and this takes them all.
NO_LANDLOCK = """
import ctypes, os, sys
libc, makes_sockets = ctypes.CDLL(None), ctypes.c_uint64(1 << 9)
rules = libc.syscall(444, ctypes.byref(makes_sockets), 8, 0)
while libc.syscall(446, rules, 0) == 0:
    pass
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_with_no_sandbox_to_be_had_it_says_why_and_what_to_do(node):
    program = [*without("user")[:-1], sys.executable, "-c", NO_LANDLOCK, GPUWATCH]
    words = job(node, "open('saved', 'w')")

    said = start_fit(node, *words, program=program).wait(CANNOT_TELL).stderr
    assert all(it in said for it in ("Landlock", "user.max_user_namespaces", "--no-sandbox"))
    assert not (node.dir / "saved").exists()
    fit(node, "--no-sandbox", *words, program=program, status=FITS)
    assert (node.dir / "saved").exists()
