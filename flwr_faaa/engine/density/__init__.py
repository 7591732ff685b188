"""Exact simulation of noisy circuits, on density matrices in the Pauli basis.

A state of n qubits is the real vector of its 4ⁿ expectation values Tr(Pρ). Its index has one
base-4 digit for each qubit, in the order I, X, Y, Z. Gates and noise are then real, sparse
matrices: Pauli transfer matrices.
"""
