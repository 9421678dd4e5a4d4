"""Results that depend on a path in some other way than by opening it and reading."""

import os
import subprocess
from pathlib import Path

import pytest
from pipeline.reads import targets
from support import require

pytestmark = pytest.mark.slow

HEADER = """
import contextlib, os, shutil, subprocess
from filecmp import cmp
from pathlib import Path
def shell(command): return subprocess.check_output(command, shell=True, text=True)
def with_default(path):
    if not path.exists(): path.write_text("1")
    return path.read_text()
def with_fallback(path):
    with contextlib.suppress(FileNotFoundError): return path.read_text()
    path.write_text("1")
    return path.read_text()
def runs(path):
    with contextlib.suppress(OSError): return subprocess.check_output(path)
def of_open(path):
    with open(path) as file: return os.fstat(file.fileno())
def extend(path, mode):
    with open(path, mode) as file:
        file.write("more")
        return file.readable() and (file.seek(0) or file.read(1))
"""
LINKS = "mkdir a b; printf 1 > a/x; printf 2 > b/x; ln -s a now", "ln -sfn b now"
AGES = "touch -t 202001010000 1; touch -t 202001020000 2", "touch 1"
EDIT = "printf 1 > x", "printf 22 > x"
ALLOW = r"printf '#!/bin/sh\necho 1' > x", "chmod +x x"
LINKED = "echo 1 > x; cp x y", "ln -sf y x"
FOLDER_AGES = f"mkdir 1 2; {AGES[0]}", AGES[1]
# Each has a folder, `@`: what the target returns, a command that fills it, and one that changes it.
CASES = {
    "resolved": ("(Path('@/now').resolve() / 'x').read_text()", *LINKS),
    "link_name": ("os.readlink('@/now')", *LINKS),
    "default": ("with_default(Path('@/x'))", "true", EDIT[1]),
    "fallback": ("with_fallback(Path('@/x'))", "true", EDIT[1]),
    "appended": ("extend('@/x', 'a') or Path('@/x').read_text()[0]", *EDIT),
    "read_append": ("extend('@/x', 'a+')", *EDIT),
    "entry_size": ("[each.stat().st_size for each in os.scandir('@')]", *EDIT),
    "stat_field": ("os.stat('@/x')[6]", *EDIT),
    "read_and_timed": ("Path('@/1').read_text() + str(os.path.getmtime('@/1'))", *AGES),
    "newest_folder": ("max('@/1', '@/2', key=os.path.getmtime)", *FOLDER_AGES),
    "newest_file": ("max(Path('@').glob('?'), key=os.path.getmtime).resolve().name", *AGES),
    "compared": ("cmp('@/x', '@/y', shallow=False)", "printf 1 > x; printf 22 > y", EDIT[1]),
    "optional_script": ("os.path.exists('@/local.py')", "true", "touch local.py"),
    "journal": ("Path('@/x-journal').read_text()", "echo 1 > x-journal", "echo 2 > x-journal"),
    "executable": ("os.access('@/x', os.X_OK)", *ALLOW),
    "by_keyword": ("os.access('@/x', mode=os.X_OK)", *ALLOW),
    "which": ("shutil.which('x', path='@')", *ALLOW),
    "mode": ("Path('@/x').stat().st_mode", *ALLOW),
    "mode_of_code": ("os.stat('@/x.py').st_mode", "touch x.py", "chmod +x x.py"),
    "mode_of_folder": ("(os.stat('@').st_mode, os.listdir('@'))", "true", "chmod 700 ."),
    "mode_of_open": ("of_open('@/x').st_mode", *ALLOW),
    "time_of_open": ("of_open('@/1').st_mtime", *AGES),
    "changed": ("os.path.getctime('@/x')", *ALLOW),
    "links": ("os.stat('@/x').st_nlink", "touch x", "ln x y"),
    "is_link": ("os.path.islink('@/x')", *LINKED),
    "entry_is_link": ("sum(each.is_symlink() for each in os.scandir('@'))", *LINKED),
    "lookalike": (
        "Path('@/site-packages.txt').read_text()",
        "echo 1 > site-packages.txt",
        "echo 2 > site-packages.txt",
    ),
}
TRACED_CASES = {
    "sorted_by_time": ("shell('ls -t @')", *AGES),
    "made": (
        "shell('cd @; make -s; cat y')",
        r"printf 'y: x\n\tcp x y' > Makefile; echo 1 > x; make -s; touch -t 202001010000 x y",
        EDIT[1],
    ),
    "folders_by_time": ("shell('ls -t @')", *FOLDER_AGES),
    "long_listing": ("shell('ls -l @')", *ALLOW),
    "tested": ("shell('test -x @/x && echo yes; cat @/x')", *ALLOW),
    "refused": ("runs('@/x')", *ALLOW),
    "not_installed": ("runs('@/x')", "true", "; ".join(ALLOW)),
    "native_link": ("shell('cat $(realpath @/now)/x')", *LINKS),
}


def run_each(cases, step):
    for name, case in cases.items():
        Path(name).mkdir(exist_ok=True)
        subprocess.run(case[step], shell=True, check=True, cwd=name)


@pytest.mark.parametrize("workers", [1, 0], ids=["traced", "inline"])
def test_each_is_kept_until_its_answer_would_change(project, request, workers):
    cases = CASES
    if workers:
        request.getfixturevalue("tracing")
        require("make")
        cases = CASES | TRACED_CASES
    project.write(flow=HEADER + targets({x: y[0].replace("@", x) for x, y in cases.items()}))
    run_each(cases, 1)
    pipe = project.load()
    pipe.make(max_workers=workers)
    before = {name: pipe.read(name) for name in cases}
    for folder in (".", "newest_file", "read_and_timed"):
        Path(folder, "unrelated").touch()
    assert pipe.outdated() == {}
    run_each(cases, 2)
    assert pipe.outdated()["resolved"] == "link `resolved/now` changed"
    assert pipe.make(max_workers=workers).built == list(cases)
    assert [name for name in cases if pipe.read(name) == before[name]] == []


@pytest.mark.parametrize("workers", [1, 0])
def test_scratch_files_and_logs_stay_out_when_the_code_looks_for_files(project, workers):
    project.write(
        flow="""
            import os, pandas
            @pipe.target
            def rows():
                with open("log.csv", "a") as log: log.write("x" * (not os.path.exists("log.csv")))
                pandas.DataFrame({"x": [1]}).to_parquet("scratch.parquet")
                return len(pandas.read_parquet("scratch.parquet"))"""
    )
    pipe = project.load()
    pipe.make(max_workers=workers)
    os.remove("scratch.parquet")
    os.remove("log.csv")
    assert pipe.outdated() == {}


def test_a_computed_pattern_counts_beside_a_literal_one(project, tracing):
    project.write(
        flow="""
            import os, polars
            @pipe.target
            def rows():
                computed = os.path.join("d", "vst.*"[::-1])
                return polars.read_csv("d/*.csv").height + polars.read_csv(computed).height"""
    )
    Path("d").mkdir()
    Path("d/a.csv").write_text("x\n1\n")
    pipe = project.load()
    for count, name in enumerate("ab", 2):
        Path(f"d/{name}.tsv").write_text("x\n1\n")
        pipe.make(max_workers=1)
        assert pipe.read("rows") == count
