"""Ways for a target to read a number, and the files and variables that hold it."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

IMPORTS = """
import duckdb, glob, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
import numpy as np, pandas as pd, polars as pl, pyarrow.parquet as pq
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
ROOT, NAME = Path(__file__).parent, "a"
def load(path): return pl.read_parquet(path)
def in_database(read):  # Left to the collector, it would be closed during some other target.
    try: return read(db := sqlite3.connect("d/a.db"))
    finally: db.close()
def gathered():
    paths = ["fixed.csv"]
    paths.extend(glob.glob("d/*.csv"))
    return pl.read_csv(paths)
def output(*words, **options): return subprocess.check_output(words, text=True, **options)
"""
# Each gives the number in the data, and can be vouched for without a tracer.
READS = {
    "open": "int(open('d/a.csv').read().split()[1])",
    "path": "int((ROOT / 'd/a.csv').read_text().split()[1])",
    "thread": "int(ThreadPoolExecutor().submit(Path('d/a.csv').read_text).result().split()[1])",
    "numpy": "int(np.loadtxt('d/a.csv', skiprows=1))",
    "pandas": "int(pd.read_csv('d/a.csv').x[0])",
    "parquet": "int(pd.read_parquet('d/a.parquet').x[0])",
    "arrow": "pq.read_table('d/a.parquet', columns=['x'])['x'][0].as_py()",
    "polars": "pl.read_csv(f'd/{NAME}.csv')['x'][0]",
    "lazy": "pl.scan_parquet(ROOT / 'd' / 'a.parquet').collect()['x'][0]",
    "helper": "load(os.path.join('d', NAME + '.parquet'))['x'][0]",
    "pattern": "pl.read_csv('d/*.csv')['x'][0]",
    "duckdb": "duckdb.sql(\"select x from 'd/a.parquet'\").fetchall()[0][0]",
    "sqlite": "in_database(lambda db: db.execute('select x from t').fetchone()[0])",
    "sql": "in_database(lambda db: int(pd.read_sql('select x from t', db).x[0]))",
    "cat": "int(output('cat', 'd/a.csv').split()[1])",
    "copied": "int(open(shutil.copy2('d/a.csv', tempfile.mkdtemp(dir='.'))).read().split()[1])",
    "touched": "open('d/a.csv', 'a').close() or int(open('d/a.csv').read().split()[1])",
    "link": "int(open('latest').read().split()[1])",
    "listing": "len(os.listdir('many'))",
    "glob": "len(glob.glob('many/*.txt'))",
    "rglob": "len(list(Path('many').rglob('*.txt')))",
    "absent": "1 + os.path.exists('many/2.txt')",
    "size": "os.path.getsize('sized')",
    "variable": "int(os.environ['NUMBER'])",
    "unset": "1 + ('SECOND' in os.environ)",
    "expanded": "int(os.path.expandvars('$NUMBER'))",
}
# These need one.
HIDDEN_READS = {
    "computed": "pl.read_parquet('teuqrap.a/d'[::-1])['x'][0]",
    "one_of_two": "pl.read_csv('fixed.csv').height * load(min(glob.glob('d/*.parquet')))['x'][0]",
    "gathered": "gathered()['x'].sum()",
    "table": "{'csv': pl.read_csv}['csv']('d/a.csv')['x'][0]",
    "parameter": "duckdb.execute('from read_csv(?)', ['d/a' + os.extsep + 'csv']).df().x[0]",
    "shell": "int(output('cd d && tail -n 1 a.csv', shell=True))",
    "shell_variable": "int(output('echo $NUMBER', shell=True))",
    "script": "int(output(sys.executable, 'tool.py'))",
}


def write_data(number, monkeypatch):
    import pandas as pd

    for folder in ("d", "many"):
        Path(folder).mkdir(exist_ok=True)
    frame = pd.DataFrame({"x": [number]})
    frame.to_csv("d/a.csv", index=False)
    frame.to_parquet("d/a.parquet")
    with closing(sqlite3.connect("d/a.db")) as database:
        frame.to_sql("t", database, if_exists="replace")
    Path(f"many/{number}.txt").touch()
    Path("sized").write_text("x" * number)
    Path("fixed.csv").write_text("x\n0\n")
    Path("tool.py").write_text("import part; print(part.N)")
    Path("part.py").write_text(f"N = {number}")
    with suppress(FileExistsError):
        Path("latest").symlink_to("d/a.csv")
    monkeypatch.setenv("NUMBER", str(number))
    if number == 2:
        monkeypatch.setenv("SECOND", "")


def targets(expressions):
    return "".join(f"pipe.target(name={x!r})(lambda: {e})\n" for x, e in expressions.items())
