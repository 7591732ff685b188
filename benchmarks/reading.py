"""CPU time and memory to read and encode CSV files, beside pandas with scikit-learn.

python benchmarks/reading.py [--rows 100000 1000000] [--repeats 3] [--files dna numbers mixed]

Each measurement is a fresh process, imports included. The exit status is 1 if a target is missed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SEQUENCE_LENGTH, COLUMN_COUNT, BLOCK_ROWS = 200, 20, 10_000
TARGET_ROWS, TARGET_SECONDS, TARGET_MEGABYTES, TARGET_GROWTH = 100_000, 3, 600, 12
FILE_KINDS = ("dna", "numbers", "mixed")


def write_csv(path: Path, kind: str, row_count: int) -> None:
    """`mixed` is a table with an identifier, five categorical columns and 5 % missing numbers."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    for start in range(0, row_count, BLOCK_ROWS):
        size = min(BLOCK_ROWS, row_count - start)
        if kind == "dna":
            bases = rng.choice(np.frombuffer(b"ACGT", "u1"), (size, SEQUENCE_LENGTH))
            frame = pd.DataFrame({"sequence": [row.tobytes().decode() for row in bases]})
        else:
            frame = pd.DataFrame(rng.normal(size=(size, COLUMN_COUNT)).round(4)).add_prefix("x")
        if kind == "mixed":
            frame = frame.mask(rng.random(frame.shape) < 0.05)
            for name in frame.columns[:5]:
                frame[name] = rng.choice(["red", "green", "blue"], size)
            frame.insert(0, "record", range(start, start + size))
        frame["label"] = np.arange(size) % 2
        frame.to_csv(path, mode="a" if start else "w", header=not start, index=False)


def read_only(path: str) -> int:
    from flwr_faaa.data import read_samples

    return len(read_samples(path))


def federate_and_encode(path: str) -> int:
    from flwr_faaa.data import DataOptions, EncodingOptions, fit_encoder, load_federation, summarise

    federation, options = load_federation(DataOptions(data=path)), EncodingOptions()
    trains = [shard.train for shard in federation.shards]
    encoder = fit_encoder([summarise(train, options) for train in trains], options)
    return sum(len(encoder.encode(samples)) for samples in [*trains, federation.test])


def encode_with_scikit_learn(path: str) -> int:
    import pandas as pd
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler, normalize

    frame = pd.read_csv(path)
    if "sequence" in frame:
        counter = CountVectorizer(analyzer="char", ngram_range=(2, 2), lowercase=False)
        return len(normalize(counter.fit_transform(frame["sequence"]), "l1").sqrt().toarray())
    transformer = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_exclude="number")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    return transformer.fit_transform(frame.filter(like="x")).shape[0]


JOBS = {job.__name__: job for job in (read_only, federate_and_encode, encode_with_scikit_learn)}


def measure_job(job: str, path: Path, row_count: int, repeats: int) -> tuple[float, float]:
    """The median CPU seconds and the largest peak megabytes."""
    command = [sys.executable, __file__, "--job", job, str(path)]
    results = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
    counts, seconds, megabytes = zip(*results, strict=True)
    if set(counts) != {row_count}:
        raise SystemExit(f"{job} encoded {counts[0]} of {row_count} rows")
    return sorted(seconds)[repeats // 2], max(megabytes)


def measure_file(kind: str, row_counts: list[int], repeats: int, path: Path) -> bool:
    """Print a line for each job and size, and return whether all targets are met."""
    base_seconds, is_met = {}, True
    for row_count in sorted(row_counts):
        # A child process inherits its parent's peak memory, so the parent stays small.
        subprocess.check_call(
            [sys.executable, __file__, "--write", str(path), kind, str(row_count)]
        )
        for job, function in JOBS.items():
            is_ours = function is not encode_with_scikit_learn
            if not is_ours and row_count > TARGET_ROWS:
                continue
            seconds, megabytes = measure_job(job, path, row_count, repeats)
            line = f"{kind:8} {job:25} {row_count:>10,} {seconds:>8.2f} {megabytes:>6.0f}"
            if is_ours and row_count == TARGET_ROWS:
                base_seconds[job] = seconds
                is_met &= seconds <= TARGET_SECONDS and megabytes <= TARGET_MEGABYTES
            elif job in base_seconds and row_count == 10 * TARGET_ROWS:
                line += f"  {seconds / base_seconds[job]:.1f} times as long"
                is_met &= seconds <= TARGET_GROWTH * base_seconds[job]
            print(line, flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[TARGET_ROWS, 10 * TARGET_ROWS])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", nargs="+", choices=FILE_KINDS, default=FILE_KINDS)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        path, kind, row_count = arguments.write
        write_csv(Path(path), kind, int(row_count))
        return 0
    if arguments.job:
        job, path = arguments.job
        row_count = JOBS[job](path)
        unit = 1 if sys.platform == "darwin" else 1024
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
        print(json.dumps([row_count, time.process_time(), megabytes]))
        return 0

    print(f"{'file':8} {'job':25} {'rows':>10} {'CPU s':>8} {'MB':>6}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        results = [
            measure_file(k, arguments.rows, arguments.repeats, path) for k in arguments.files
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
