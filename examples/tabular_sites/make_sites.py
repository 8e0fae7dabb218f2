"""Split the Wisconsin breast cancer data, which scikit-learn ships, into three made-up hospitals.

The data is by Wolberg, Street and Mangasarian (UCI Machine Learning Repository).
"""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

here = Path(__file__).parent
(here / "sites").mkdir(exist_ok=True)

data = load_breast_cancer(as_frame=True)
rows = data.data.assign(diagnosis=data.target_names[data.target]).sample(frac=1, random_state=0)
rows.insert(0, "patient_id", rows.index)
new, oslo, rest = rows[:40], rows[40:300], rows[300:]
bern = rest[rest.diagnosis == "benign"][:100]
lyon = rest.drop(bern.index)

# The sites differ as real ones do. Oslo has gaps.
oslo = oslo.assign(**{"mean texture": oslo["mean texture"].mask(oslo.index % 10 == 0)})
oslo.to_csv(here / "sites/oslo.csv", index=False)
# Lyon saves from a French spreadsheet, with its own order and case of columns.
lyon = lyon.iloc[:, ::-1].rename(columns=str.upper)
lyon.to_csv(here / "sites/lyon.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
# Bern uses Parquet, and has seen benign cases only.
bern.to_parquet(here / "sites/bern.parquet", index=False)

new.to_csv(here / "new_patients.csv", index=False)
print(f"Wrote {here / 'sites'} and {here / 'new_patients.csv'}")
