"""The compiler and its intermediate forms. Nothing here imports Numba or depends on a device.

`lower_circuit` decomposes a circuit gate by gate, so that noise can attach to each gate.
`build_program` then moves the Clifford gates into a frame, and leaves only Pauli rotations.
"""
