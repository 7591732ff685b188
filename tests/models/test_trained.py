"""Using a model after its run."""

import base64
import errno
import json
import pickle

import numpy as np
import pytest
from qiskit import qasm3, qpy
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector
from scipy.special import softmax
from sklearn import metrics
from toy import FAST_SETTINGS, make_gc_dataset

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import load_model, simulate

TEST = make_gc_dataset(60, seed=1, labels=("low", "mid", "top"))


@pytest.mark.parametrize("model", ["qnn", "vqc", "pegasos"])
def test_loaded_model_gives_the_runs_stored_scores(model, tmp_path):
    values = FAST_SETTINGS | {"model": model, "personalize": "weighted"}
    train = make_gc_dataset(150, labels=("low", "mid", "top"))
    run = simulate(values, data=train, test_data=TEST, out=tmp_path)
    loaded, (rows, truth) = load_model(tmp_path), TEST
    predicted, probabilities = loaded.predict(rows), loaded.predict_proba(rows)

    assert loaded.score(rows, truth) == run.accuracy == metrics.accuracy_score(truth, predicted)
    assert list(loaded.classes_[probabilities.argmax(axis=1)]) == list(predicted)
    assert run.summary["confusion"][:3] == metrics.confusion_matrix(truth, predicted).tolist()
    balanced = metrics.balanced_accuracy_score(truth, predicted)
    assert run.summary["balanced-accuracy"] == pytest.approx(balanced)
    area = metrics.roc_auc_score(truth, probabilities, multi_class="ovr")
    assert run.summary["auc"] == pytest.approx(area)
    own = loaded.for_client("client-1").predict_proba(rows)
    np.testing.assert_array_equal(own, run.model.for_client("client-1").predict_proba(rows))
    assert not np.allclose(own, probabilities)


@pytest.mark.parametrize("suffix", [".qasm", ".qpy"])
@pytest.mark.parametrize("encoding", ["kmer", "zz"])
def test_exported_circuit_gives_the_same_probabilities_in_qiskit(encoding, suffix, tmp_path):
    model, path = (
        simulate(FAST_SETTINGS | {"encoding": encoding}).model,
        tmp_path / f"circuit{suffix}",
    )
    model.export(path)
    with path.open("rb") as file:
        circuit = qpy.load(file)[0] if suffix == ".qpy" else qasm3.load(path)
    rows, odd = TEST[0][::12], np.array([n.bit_count() % 2 for n in range(16)])
    outcomes = [
        Statevector(circuit.assign_parameters(values)).probabilities()
        for values in model.circuit_inputs(rows)
    ]
    by_parity = np.array([np.bincount(odd, probabilities) for probabilities in outcomes])
    expected = softmax(16 * by_parity + 4 * model.parameters[-2:], axis=1)
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-9)
    with pytest.raises(InputError, match="exists"):
        model.export(path)


@pytest.mark.parametrize("suffix", [".qasm", ".qpy"])
def test_circuit_file_trains_as_the_same_circuits_from_python(suffix, tmp_path):
    feature_map, ansatz = zz_feature_map(3), real_amplitudes(3, reps=3)
    path = tmp_path / f"own{suffix}"
    if suffix == ".qasm":
        path.write_text(qasm3.dumps(feature_map.compose(ansatz)))
    else:
        with path.open("wb") as file:
            qpy.dump(feature_map.compose(ansatz), file)
    values = FAST_SETTINGS | {"encoding": "zz", "links": "ideal"}
    from_file = simulate(values | {"circuit": path}).model
    from_python = simulate(values, feature_map=feature_map, ansatz=ansatz).model
    np.testing.assert_allclose(from_file.parameters, from_python.parameters, atol=1e-6)


def test_model_can_be_pickled_after_it_has_predicted():
    model = simulate(FAST_SETTINGS).model
    expected = model.predict_proba(TEST[0])
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(TEST[0]), expected
    )


def test_integer_labels_come_back_as_integers():
    model = simulate(FAST_SETTINGS, data=make_gc_dataset(labels=(2, 10))).model
    assert model.classes_.tolist() == [2, 10]


def test_equal_models_have_identical_files(tmp_path):
    for name in ("first.json", "second.json"):
        simulate(FAST_SETTINGS | {"encoding": "zz"}).model.save(tmp_path / name)
    assert (tmp_path / "first.json").read_bytes() == (tmp_path / "second.json").read_bytes()


def test_qpy_is_written_in_the_oldest_version_and_a_newer_one_is_named(tmp_path):
    model = simulate(FAST_SETTINGS).model
    model.export(tmp_path / "circuit.qpy")
    model.save(path := tmp_path / "model.json")
    document = json.loads(path.read_text())
    content = bytearray(base64.b64decode(document["blueprint"]["architecture"]["circuit"]))
    assert content[6] == (tmp_path / "circuit.qpy").read_bytes()[6] == qpy.QPY_COMPATIBILITY_VERSION

    content[6] = qpy.QPY_VERSION + 1
    document["blueprint"]["architecture"]["circuit"] = base64.b64encode(content).decode()
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"QPY version {qpy.QPY_VERSION + 1}.*Upgrade"):
        load_model(path).predict(TEST[0])


@pytest.mark.parametrize("suffix", [".qasm", ".qpy"])
def test_failed_export_leaves_nothing_that_blocks_the_retry(suffix, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = simulate(FAST_SETTINGS).model
    for target in ("os.fsync", "qiskit.qasm3.dumps" if suffix == ".qasm" else "qiskit.qpy.dump"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(target, fail)
            model.export(tmp_path / f"circuit{suffix}")
        assert not list(tmp_path.iterdir())
    model.export(tmp_path / f"circuit{suffix}")


def test_file_from_a_later_release_is_refused(tmp_path):
    simulate(FAST_SETTINGS).model.save(path := tmp_path / "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        load_model(path)


def test_rows_of_another_kind_are_refused():
    with pytest.raises(InputError, match="DNA"):
        simulate(FAST_SETTINGS).model.predict(np.ones((2, 16)))
