"""What a large package of your own costs the caller: `python benchmarks/own_modules.py`.

The package is a copy of sympy beside the script, where callq takes it for the user's code. Each
round runs two fresh processes, one with callq and one without, and the median is shown.
"""

import compileall
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 7

SCRIPT = """
import json, sys, time

if sys.argv[1] == "callq":
    import callq

def cpu(step, count=1):
    started = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - started) / count * 1000

figures = {"import": cpu(lambda: __import__("sympy"))}
import sympy

x = sympy.Symbol("x")

def derive(power):
    return str(sympy.diff(x**power, x))

def submit():
    assert q.submit(derive, 2).result() == "2*x"

if sys.argv[1] == "callq":
    with callq.TaskQueue(1) as q:
        figures["first"], figures["later"] = cpu(submit), cpu(submit, 50)
print(json.dumps(figures))
"""


def measure(script: Path, way: str) -> dict[str, float]:
    return dict(json.loads(subprocess.check_output([sys.executable, script, way])))


def main() -> None:
    installed = importlib.util.find_spec("sympy")
    assert installed is not None and installed.origin is not None, "needs the benchmarks extra"
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(Path(installed.origin).parent, Path(folder, "sympy"))
        compileall.compile_dir(package, quiet=2)
        script = Path(folder, "script.py")
        script.write_text(SCRIPT)
        rounds = [(measure(script, "plain"), measure(script, "callq")) for _ in range(ROUNDS)]
    plain = statistics.median(without["import"] for without, _ in rounds)
    imported, first, later = (
        statistics.median(ours[step] for _, ours in rounds) for step in ("import", "first", "later")
    )
    print("| CPU time | ms | against, ms | ratio | target |\n" + "|---" * 5 + "|")
    for title, ours, other, target in (
        ("The import, against one without callq", imported, plain, 1.5),
        ("The first submit, against that import", first, imported, 4),
    ):
        print(f"| {title} | {ours:.0f} | {other:.0f} | {ours / other:.2f} | < {target} |")
    print(f"| A later submit | {later:.2f} | | | |")


if __name__ == "__main__":
    main()
