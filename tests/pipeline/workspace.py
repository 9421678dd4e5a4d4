"""A user's project in a temporary folder, to edit and to build."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap

HEADER = "import callq\npipe = callq.Pipeline()\n"
MAIN = """
if __name__ == "__main__":
    import json
    report = pipe.make(max_workers=1)
    values = {name: repr(pipe.read(name)) for name in report.built + report.skipped}
    print(json.dumps([report.built, values]))
"""


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.store = folder / ".callq"

    def write(self, **modules):
        """Every file gets one timestamp, as if each edit came within the same second."""
        for name, source in modules.items():
            path = self.folder / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            source = textwrap.dedent(source)
            path.write_text(HEADER + source + MAIN if name == "flow" else source)
            os.utime(path, (1_700_000_000, 1_700_000_000))

    def edit(self, name, old, new):
        path = self.folder / f"{name}.py"
        source = path.read_text()
        assert old in source
        path.write_text(source.replace(old, new))
        os.utime(path, (1_700_000_000, 1_700_000_000))

    def forget(self):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        importlib.invalidate_caches()

    def load(self):
        """The pipeline in flow.py, with all of the project imported anew."""
        self.forget()
        return importlib.import_module("flow").pipe

    def load_as_script(self):
        """The same, but in a module that no worker can import."""
        self.forget()
        spec = importlib.util.spec_from_file_location("unlisted", self.folder / "flow.py")
        module = sys.modules["unlisted"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.pipe

    def start(self, *arguments, **options):
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | {"PYTHONHASHSEED": "random"},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
        )

    def python(self, *arguments, status=0):
        process = self.start(*arguments)
        output, errors = process.communicate(timeout=100)
        assert process.returncode == status, output + errors
        return output, errors

    def callq(self, *arguments, status=0):
        return self.python("-m", "callq", *arguments, status=status)

    def run(self):
        """Build in a new interpreter. Returns what was built, and the `repr` of each value."""
        return json.loads(self.python("flow.py")[0].splitlines()[-1])

    def snapshot(self):
        return {path: path.read_bytes() for path in self.store.rglob("*") if path.is_file()}


def build(pipe, *names, **options):
    """Build in this process, and return the names of the targets that ran."""
    return pipe.make(*names, max_workers=0, **options).built
