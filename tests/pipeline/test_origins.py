"""Which modules a pipeline follows as the user's code, and which it knows by their versions."""

from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from callq.pipeline.code.origins import Origins
from callq.shipping import importable


@pytest.mark.parametrize(
    ("file", "has_release", "is_own"),
    [
        ("project/kit.py", False, True),
        ("project/kit/part.py", False, True),
        ("project/kit.pyc", False, True),
        (f"project/kit{EXTENSION_SUFFIXES[0]}", False, True),
        ("site-packages/kit.py", False, True),
        ("site-packages/kit.py", True, False),
        ("vendored/kit.py", True, False),
    ],
)
@pytest.mark.parametrize("claimed", [set(), {"kit.py"}])
def test_code_without_a_version_is_the_users(
    tmp_path, monkeypatch, file, has_release, is_own, claimed
):
    folder = tmp_path / file.partition("/")[0]
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    if has_release:
        (info := folder / "kit-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: kit\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(importable, "applications", claimed)
    assert Origins("flow").versions("kit") == (None if is_own else {"kit": "1.0"})


@pytest.mark.parametrize("module", ["sys", "os", "json.decoder", "math", "callq", "pytest"])
def test_python_callq_and_libraries_are_not_the_users(module):
    assert not Origins("flow").is_own(module)
