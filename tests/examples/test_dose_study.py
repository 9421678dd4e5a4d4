"""The study's pipeline, through ten ordinary edits."""

import shutil

import pytest
from pipeline.workspace import Workspace
from support import ROOT

from callq.pipeline import Results

pytestmark = pytest.mark.slow

SECTIONS = "settings cleaning model resampling style"
FITS = "fit bootstrap summary figure report"


def replace(name, old, new):
    def edit(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    return edit


# Each with the targets that it should rerun, and how many branches of those that have any.
EDITS = [
    (replace("settings.yaml", "Largest effect at", "Effect at"), f"{SECTIONS} figure report", 0),
    (replace("data/meadow.csv", "\n7,", "\n700,4,31.5\n7,"), f"files cleaned {FITS}", 1),
    (lambda x: shutil.copy(x / "data/meadow.csv", x / "data/bay.csv"), f"files cleaned {FITS}", 1),
    (lambda x: (x / "data/hilltop.csv").unlink(), "files summary figure report", 0),
    (replace("settings.yaml", "max_dose: 10", "max_dose: 5"), f"{SECTIONS} cleaned {FITS}", 4),
    (replace("settings.yaml", "0.95", "0.9"), f"{SECTIONS} bootstrap summary figure report", 4),
    (replace("study.py", "response, 1)[0]", "response, 2)[:2].sum()"), FITS, 4),
    (replace("study.py", "\n\ndef clean", "\n\n# Blanks are dropped.\ndef clean"), "", 0),
    (replace("pipeline.py", "# Dose study", "# The dose study"), "report", 0),
    (lambda x: (x / "output/effects.png").unlink(), "figure", 0),
]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    folder = copy(ROOT / "examples/dose_study", tmp_path / "study", "data")
    replace("settings.yaml", "resamples: 2000", "resamples: 50")(folder)
    return folder


def copy(source, folder, *left_out):
    return shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns(".callq", "output", "__pycache__", *left_out)
    )


def make(folder):
    """Returns how many tasks each target ran."""
    lines = Workspace(folder).callq("make", "--workers", "1")[0].splitlines()
    built = [line.replace("(", "").split()[1:] for line in lines if line.startswith("built")]
    return {words[0]: int(words[1]) if words[1:] else 1 for words in built}


def outcome(folder):
    results = Results(folder / ".callq")
    files = {path.name: path.read_bytes() for path in (folder / "output").iterdir()}
    return files, results.read("summary").to_dict(), [x.to_dict() for x in results.read("cleaned")]


def test_one_command_makes_the_data_and_a_report_that_finds_the_effects(study):
    assert make(study)["bootstrap"] == 4
    summary = Results(study / ".callq").read("summary")
    assert summary["effect"].tolist() == pytest.approx([9, 12, 7.5, 10.5], abs=2.5)
    assert ((summary["low"] < summary["effect"]) & (summary["effect"] < summary["high"])).all()
    assert "| riverside |" in (study / "output/report.md").read_text()
    assert make(study) == {}


@pytest.mark.timeout(900)
def test_after_each_edit_a_build_runs_little_and_equals_one_from_scratch(study, tmp_path):
    make(study)
    for number, (edit, targets, branches) in enumerate(EDITS):
        edit(study)
        expected = {
            x: branches if x in ("cleaned", "fit", "bootstrap") else 1 for x in targets.split()
        }
        assert make(study) == expected, number
        make(scratch := copy(study, tmp_path / str(number)))
        assert outcome(study) == outcome(scratch), number
