"""A study at several sites, from a folder of CSV files to a figure and a report.

    callq make examples/dose_study/pipeline.py

The first build invents the files in data/. Then edit one, add one, or change settings.yaml or
study.py, and ask `callq outdated` what that costs. The results are in output/.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import study
import yaml

import callq

HERE = Path(__file__).parent
Section = dict[str, Any]

# Only one bootstrap runs at a time. On a cluster, this function would make a queue of Slurm jobs.
pipe = callq.Pipeline(seed=1, queues={"heavy": partial(callq.TaskQueue, 1)})


@pipe.target
def settings() -> dict[str, Section]:
    return yaml.safe_load((HERE / "settings.yaml").read_text(encoding="utf-8"))


# Each section has a target. All four rerun when the file changes, but only one that gives a new
# value reruns what lies below it. So a new plot title refits nothing.
@pipe.target
def cleaning(settings: dict[str, Section]) -> Section:
    return settings["cleaning"]


@pipe.target
def model(settings: dict[str, Section]) -> Section:
    return settings["model"]


@pipe.target
def resampling(settings: dict[str, Section]) -> Section:
    return settings["bootstrap"]


@pipe.target
def style(settings: dict[str, Section]) -> Section:
    return settings["plot"]


@pipe.target(file=True)
def files() -> list[Path]:
    if not (folder := HERE / "data").exists():
        study.invent_data(folder)
    return sorted(folder.glob("*.csv"))


@pipe.target(map="files")
def cleaned(files: Path, cleaning: Section) -> pd.DataFrame:
    return study.clean(pd.read_csv(files), **cleaning).assign(site=files.stem)


@pipe.target(map="cleaned")
def fit(cleaned: pd.DataFrame, model: Section) -> dict[str, Any]:
    effect = study.largest_effect(*cleaned[["dose", "response"]].to_numpy().T, **model)
    return {"site": cleaned["site"][0], "patients": len(cleaned), "effect": effect}


@pipe.target(map="cleaned", on="heavy")
def bootstrap(cleaned: pd.DataFrame, model: Section, resampling: Section) -> list[float]:
    random = np.random.default_rng(callq.current().seed)
    rows = cleaned[["dose", "response"]].to_numpy()
    samples = (random.choice(rows, len(rows)) for _ in range(resampling["resamples"]))
    effects = [study.largest_effect(*sample.T, **model) for sample in samples]
    tail = (1 - resampling["level"]) / 2
    return np.quantile(effects, [tail, 1 - tail]).tolist()


@pipe.target
def summary(fit: list[dict[str, Any]], bootstrap: list[list[float]]) -> pd.DataFrame:
    return pd.DataFrame(fit).join(pd.DataFrame(bootstrap, columns=["low", "high"]))


@pipe.target(file=True)
def figure(summary: pd.DataFrame, style: Section) -> Path:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(6, 3), layout="constrained")
    panel = picture.subplots()
    panel.hlines(summary["site"], summary["low"], summary["high"], color=style["colour"])
    panel.plot(summary["effect"], summary["site"], "o", color=style["colour"])
    panel.set(title=style["title"], xlabel="Rise in response")
    picture.savefig(path := output("effects.png"), dpi=120)
    return path


@pipe.target(file=True)
def report(summary: pd.DataFrame, figure: Path, resampling: Section) -> Path:
    lines = [
        f"# Dose study\n\n![The effect at each site]({figure.name})\n",
        f"| Site | Patients | Largest effect | {resampling['level']:.0%} interval |",
        "|---|---|---|---|",
        *(
            f"| {row.site} | {row.patients} | {row.effect:.2f} | {row.low:.2f} to {row.high:.2f} |"
            for row in summary.itertuples()
        ),
    ]
    (path := output("report.md")).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def output(name: str) -> Path:
    (HERE / "output").mkdir(exist_ok=True)
    return HERE / "output" / name


if __name__ == "__main__":
    print(f"built {pipe.make().built}; see {pipe.read('report')}")
