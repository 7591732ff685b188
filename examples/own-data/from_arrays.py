"""Train on arrays, and use the result as a scikit-learn classifier."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from flwr_faaa.experiment import simulate

rows, labels = load_breast_cancer(return_X_y=True)
train, test, train_labels, test_labels = train_test_split(rows, labels, random_state=0)
model = simulate(
    {"num-clients": 4}, data=(train, train_labels), test_data=(test, test_labels)
).model

print(model.predict_proba(test[:3]).round(3))
print(f"Test accuracy {model.score(test, test_labels):.3f}")
