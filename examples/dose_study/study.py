"""A made-up study of a drug at several sites: its data, and the model that is fitted to them."""

from pathlib import Path

import numpy as np
import pandas as pd

EFFECTS = {"harbour": 9.0, "hilltop": 12.0, "meadow": 7.5, "riverside": 10.5}


def invent_data(folder: Path, patients: int = 120) -> None:
    """One CSV file for each site, with the blanks, repeats and slips that real ones have."""
    folder.mkdir()
    random = np.random.default_rng(1)
    for site, effect in EFFECTS.items():
        dose = random.choice([0, 0.5, 1, 2, 4, 8], patients)
        response = 20 + effect * dose / (2 + dose) + random.normal(0, 2.5, patients)
        table = pd.DataFrame({"patient": range(patients), "dose": dose, "response": response})
        table.loc[random.choice(patients, 5), "response"] = None
        table.loc[random.choice(patients, 2), "dose"] = 80
        pd.concat([table, table.head(3)]).round(2).to_csv(folder / f"{site}.csv", index=False)


def clean(table: pd.DataFrame, max_dose: float) -> pd.DataFrame:
    table = table.dropna().drop_duplicates("patient")
    return table[table["dose"] <= max_dose].reset_index(drop=True)


def largest_effect(dose: np.ndarray, response: np.ndarray, half_effect_dose: float) -> float:
    """Of a response that levels off as the dose grows, by least squares."""
    return float(np.polyfit(dose / (half_effect_dose + dose), response, 1)[0])
