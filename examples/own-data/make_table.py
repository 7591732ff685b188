"""Write scikit-learn's wine table as a stand-in for your file. Labs, casks and gaps are made up."""

import csv
from pathlib import Path

from sklearn.datasets import load_wine

wine = load_wine()
with Path("wine.csv").open("x", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["bottle", "lab", "cask", *wine.feature_names, "cultivar"])
    for index, (row, label) in enumerate(zip(wine.data, wine.target, strict=True)):
        lab, cask = ("north", "east", "south")[index % 3], ("oak", "steel")[index % 2]
        alcohol = "?" if index % 20 == 0 else row[0]
        writer.writerow([index + 1, lab, cask, alcohol, *row[1:], "ABC"[label]])
