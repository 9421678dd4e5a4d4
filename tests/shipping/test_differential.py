"""A task gives what a direct call gives, in a script and in a notebook."""

import textwrap

import pytest
from shipping.direct_cases import HEAVY, LIBRARY, LIGHT
from support import require_package, run_script, slow

START = """
import callq
q = callq.TaskQueue(1)
def run(*call):
    return q.submit(*call).result()
def same(*call):
    there, here = run(*call), call[0](*call[1:])
    assert there == here, (there, here)
def refused(*call):
    error = q.submit(*call).exception()
    assert isinstance(error, callq.SerializationError), error
    return str(error)
"""

NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell
sys.path[0] = ""
shell = InteractiveShell.instance()
for cell in {!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""


CASES = {name: textwrap.dedent(source).lstrip() for name, source in (LIGHT | HEAVY).items()}


def libraries(case):
    first = CASES[case].partition("\n")[0]
    return first[1:].split() if first.startswith("#") else []


@pytest.mark.parametrize("how", ["script", slow("notebook")])
@pytest.mark.parametrize("case", [slow(x) if libraries(x) else x for x in CASES])
def test_a_task_gives_what_a_direct_call_gives(tmp_path, case, how):
    for library in libraries(case):
        require_package(library)
    source = CASES[case]
    first, _, rest = source.partition("\n")
    (tmp_path / "library.py").write_text(LIBRARY)
    cells = [first, START, *rest.split("\n\n")] if "__future__" in first else None
    cells = cells or [START, *source.split("\n\n")]
    program = "\n".join(cells) if how == "script" else NOTEBOOK.format(cells)
    run_script(tmp_path, program, env={"IPYTHONDIR": str(tmp_path)})
