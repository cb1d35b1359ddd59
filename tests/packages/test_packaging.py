"""The packages' layout, from the files that are already built, and the dependencies' licences.

tests/packages has the checks that need a real `scripts/package` build.
"""

import base64
import csv
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness import LIBRARY, RELEASE, ROOT, MiB
from shipping import archives, backend, elf, licences, project

MACHINE = os.uname().machine
JOB = "import minicuda; minicuda.alloc(3 << 20)"

pytestmark = pytest.mark.xdist_group("packaging")


def make(out):
    wheel = archives.wheel(RELEASE, [f"linux_{MACHINE}"], out)
    return archives.tarball(RELEASE, MACHINE, out), wheel


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return make(tmp_path_factory.mktemp("dist"))


def check_install(node, prefix):
    gpuwatch = prefix / "bin/gpuwatch"
    library = Path(node.run(gpuwatch, "lib", record=False).stdout.strip())
    assert library == prefix / "lib/libgpuwatch.so"

    node.run(gpuwatch, "run", "--", sys.executable, "-c", JOB, record=False)

    assert node.report()["processes"][0]["gpus"][0]["peak_bytes"] == 3 * MiB
    first = node.trace()[0]
    for program in project.PROGRAMS:
        printed = node.run(prefix / "bin" / program, "--version", record=False).stdout
        assert printed == f"{program} {project.field('version')} ({first['commit']})\n"


def test_the_tarball_holds_the_programs_the_simulator_and_the_notices_and_works(node, packages):
    with tarfile.open(packages[0]) as tar:
        files = {entry.name: entry.mode for entry in tar if entry.isfile()}
        assert {(entry.uid, entry.gid, entry.uname) for entry in tar} == {(0, 0, "")}
    top = f"gpuwatch-{project.field('version')}"
    assert files == {
        f"{top}/bin/gpuwatch": 0o755,
        f"{top}/bin/gpuwatch-report": 0o755,
        f"{top}/lib/libgpuwatch.so": 0o755,
        f"{top}/share/doc/gpuwatch/LICENSE-APACHE": 0o644,
        f"{top}/share/doc/gpuwatch/LICENSE-MIT": 0o644,
        f"{top}/share/doc/gpuwatch/THIRD-PARTY-NOTICES": 0o644,
        **{f"{top}/lib/gpuwatch/simulator/{name}": 0o755 for name in project.SIMULATOR.values()},
    }
    assert [name for name in files if ".so" in name] == [f"{top}/lib/libgpuwatch.so"]

    node.run("tar", "-xzf", packages[0], record=False)
    check_install(node, node.dir / top)


def test_pip_installs_the_wheel_and_removes_all_of_it(node, packages):
    prefix = node.dir / "env"
    node.run(sys.executable, "-m", "venv", "--without-pip", prefix, record=False)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]

    node.run(*pip, "install", "--no-index", packages[1], record=False)
    check_install(node, prefix)

    node.run(*pip, "uninstall", "--yes", "gpuwatch", record=False)
    assert list(prefix.rglob("*gpuwatch*")) == []


def test_the_wheels_record_is_true(packages):
    with zipfile.ZipFile(packages[1]) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    (record,) = (name for name in files if name.endswith("/RECORD"))
    rows = list(csv.reader(files.pop(record).decode().splitlines()))

    assert rows.pop() == [record, "", ""]
    assert [name for name, _, _ in rows] == list(files)
    for name, digest, size in rows:
        stated = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
        assert (stated, int(size)) == (hashlib.sha256(files[name]).digest(), len(files[name]))


def test_the_same_files_give_the_same_archives(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    monkeypatch.setattr(licences, "notices", lambda: "")
    sums = []
    for age, folder in enumerate([tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
        for name in (project.LIBRARY, *project.PROGRAMS, *project.SIMULATOR):
            (folder / name).write_text(name)
            os.utime(folder / name, (age, age))
        monkeypatch.setattr("time.time", lambda age=age: 1.8e9 + 100 * age)
        made = [archives.tarball(folder, MACHINE, folder), archives.wheel(folder, ["any"], folder)]
        sums.append(archives.checksums(made, folder).read_text())
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)

    assert sums[0] == sums[1]


def test_the_source_archive_can_be_built_from(tmp_path):
    name = backend.build_sdist(str(tmp_path))

    with tarfile.open(tmp_path / name) as tar:
        names = {entry.partition("/")[2] for entry in tar.getnames()}
    assert {"PKG-INFO", "pyproject.toml", "Cargo.lock", "scripts/lib/shipping/backend.py"} <= names
    assert "target" not in names


def test_pip_without_rust_is_told_what_is_missing(tmp_path, monkeypatch):
    (tmp_path / "cc").symlink_to(shutil.which("cc"))
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(SystemExit, match="PATH has no cargo"):
        backend.prepare_metadata_for_build_wheel(str(tmp_path))


def test_the_built_library_exports_the_hooks_that_packaging_expects():
    assert elf.library_problems(LIBRARY) == []


def test_no_program_holds_the_recorder():
    tree = project.output("cargo", "tree", "--locked", "--package=gpuwatch-report")
    assert "gpuwatch-trace" in tree and "gpuwatch-preload" not in tree


def test_a_library_that_would_not_load_everywhere_is_refused(node):
    source = """
        #include <sys/random.h>
        int absent(void);
        int stray(char *bytes) { return getrandom(bytes, 1, 0) + absent(); }
    """
    library = node.compile(source, "-shared", "-Wl,--no-as-needed,-rpath,/x,-z,execstack")
    (other,) = set(project.ARCHITECTURES) - {MACHINE}

    problems = elf.portability_problems(library, other) + elf.library_problems(library)

    assert {problem.removeprefix(f"{library.name} ") for problem in problems} >= {
        f"is not built for {other}",
        "needs glibc 2.25",
        "needs absent, which its glibc lacks",
        "needs libcuda.so.1",
        "has a library search path of its own",
        "asks for an executable stack",
        "exports stray, which is no hook",
        "does not export cuMemAlloc_v2",
        "lacks the soname libgpuwatch.so",
        "can be unloaded",
    }


def test_every_dependency_has_an_allowed_licence():
    components = licences.crates() + licences.vendored()

    assert {"serde", "cudarc"} <= {each.name.split()[0] for each in components}
    assert licences.problems(components) == []


def test_the_notices_hold_the_licence_of_all_that_is_shipped():
    shipped, notices = licences.shipped(), licences.notices()

    assert "clap v" in notices and "cudarc" not in notices
    for each in shipped:
        assert each.texts(), f"{each.name} has no licence file"
        assert f"{each.name}: {each.licence}\n" in notices
        assert all(text in notices for text in each.texts())


def test_minified_code_is_vendored_with_its_licence():
    folders = [each.folder for each in licences.vendored()]
    for path in (ROOT / "src").rglob("*.min.*"):
        assert any(path.is_relative_to(folder) for folder in folders), path


def test_vendored_code_without_an_allowed_licence_is_refused(node):
    node.write("vendor/good/LICENSE", (ROOT / "LICENSE-MIT").read_text())
    node.write("vendor/copyleft/COPYING", "GNU GENERAL PUBLIC LICENSE")
    node.write("vendor/loose.min.js", "")

    problems = licences.problems(licences.vendored(node.dir))

    assert [problem.split()[0] for problem in problems] == ["copyleft", "loose.min.js"]


@pytest.mark.parametrize(
    ("expression", "allowed"),
    [
        ("MIT/Apache-2.0", True),
        ("GPL-2.0 OR MIT", True),
        ("(MIT OR Apache-2.0) AND Unicode-3.0", True),
        ("Apache-2.0 WITH LLVM-exception", True),
        ("MIT OR GPL-2.0 AND ISC", True),
        ("(MIT OR ISC) AND GPL-2.0", False),
        ("MIT WITH Commons-Clause", False),
        ("AGPL-3.0-only", False),
        ("MIT GPL-2.0", False),
        ("(MIT", False),
        ("", False),
    ],
)
def test_licence_expressions(expression, allowed):
    assert licences.is_allowed(expression) == allowed


def test_no_crate_needs_a_newer_rust_than_the_workspace_declares():
    def number(version):
        return tuple(map(int, version.split(".")[:2]))

    needs = {crate["name"]: crate["rust_version"] for crate in project.metadata()["packages"]}
    ours = number(project.field("rust_version"))
    assert [name for name, version in needs.items() if version and number(version) > ours] == []


def test_the_slurm_recipe_records_reports_and_keeps_the_jobs_status(node):
    stand_ins = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'test -z "$LD_PRELOAD" && test "$1" = --cpus-per-task=32 && shift && exec "$@"',
        "torchrun": f'echo "$@" >arguments; "{sys.executable}" -c "{JOB}"; exit 3',
    }
    for name, text in stand_ins.items():
        node.write(f"bin/{name}", f"#!/bin/sh\n{text}\n").chmod(0o755)
    env = {"SLURM_JOB_ID": 77, "SLURM_NNODES": 2, "PATH": f"{node.dir}/bin:{RELEASE}:/usr/bin:/bin"}
    asked = dict(re.findall(r"#SBATCH --(\S+)=(\S+)", (ROOT / "deploy/slurm.sbatch").read_text()))
    assert "mem" in asked
    env["SLURM_CPUS_PER_TASK"] = asked["cpus-per-task"]

    job = node.run(
        "bash", ROOT / "deploy/slurm.sbatch", "train.py", env=env, record=False, status=3
    )

    assert (node.dir / "arguments").read_text().endswith("first:29400 train.py\n")
    assert [path.parent.name for path in node.trace_files()] == ["77"]
    assert "3 MiB" in job.stdout


@pytest.mark.parametrize(
    ("given", "mounted", "used"),
    [("/trace", "/data", "trace"), ("/trace", "/trace", "/trace"), ("/data", "/data", "/data")],
)
def test_under_apptainer_the_image_records_where_it_can_write(node, given, mounted, used):
    [script] = re.findall(r"echo '(.*)' >/.singularity.d", (ROOT / "deploy/Dockerfile").read_text())
    mounts = node.write("mountinfo", f"36 35 98:0 /home/x {mounted} rw - ext4 /dev/sda rw\n")
    script = script.replace("/proc/self/mountinfo", str(mounts)) + "; printenv GPUWATCH_DIR"

    assert node.run("sh", "-ec", script, env={"GPUWATCH_DIR": given}).stdout == f"{used}\n"


def test_no_page_installs_the_unrelated_project_from_pypi():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*")]:
        assert not re.search(r"pip3? install gpuwatch(?![-\w])", page.read_text()), page
