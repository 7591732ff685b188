"""Train a Qiskit feature map and ansatz of your own, then run the result in plain Qiskit."""

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import z_feature_map
from qiskit.quantum_info import Statevector
from sklearn.datasets import load_iris

from flwr_faaa.experiment import simulate

ansatz, angles = QuantumCircuit(4), iter(ParameterVector("θ", 24))
for _ in range(2):
    for qubit in range(4):
        ansatz.rx(next(angles), qubit)
        ansatz.ry(next(angles), qubit)
        ansatz.cry(next(angles), qubit, (qubit + 1) % 4)  # its period of 4π is found for you

rows, labels = load_iris(return_X_y=True)
run = simulate(data=(rows, labels), feature_map=z_feature_map(4, reps=1), ansatz=ansatz)

trained = run.model.circuit().assign_parameters(run.model.circuit_inputs(rows[:1])[0])
print("Outcomes for the first flower:", Statevector(trained).probabilities().round(3))
print(f"Test accuracy {run.accuracy:.3f}")
