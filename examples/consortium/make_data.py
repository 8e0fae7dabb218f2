"""Split the Wisconsin breast cancer data, which scikit-learn ships, among three made-up hospitals.

The data is by Wolberg, Street and Mangasarian (UCI Machine Learning Repository).
"""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

data = load_breast_cancer(as_frame=True)
rows = data.data.filter(like="mean").assign(diagnosis=data.target_names[data.target])
rows = rows.sample(frac=1, random_state=0)
for site, own in ("oslo", rows[:250]), ("lyon", rows[250:420]), ("bern", rows[420:]):
    Path(site).mkdir(exist_ok=True)
    own.to_csv(Path(site, "patients.csv"), index=False)
