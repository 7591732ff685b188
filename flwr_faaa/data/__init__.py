"""Reading, partitioning and encoding of DNA sequences, tables and images."""

from flwr_faaa.data.base import Dataset, FederatedDataset, Shard
from flwr_faaa.data.datasets import collect_federation, create_dataset, load_federation, load_site
from flwr_faaa.data.description import describe, format_preprocessing
from flwr_faaa.data.encoders.encoder import Encoder
from flwr_faaa.data.encoders.fitting import fit_encoder
from flwr_faaa.data.loading import check_site_file, read_inputs, read_samples
from flwr_faaa.data.options import DataOptions, EncodingOptions
from flwr_faaa.data.pooling import pool_target_moments
from flwr_faaa.data.readers.arrays import as_samples, save_samples
from flwr_faaa.data.samples import Samples
from flwr_faaa.data.site_checks import check_sites
from flwr_faaa.data.summary import DataSummary, resolve_task, summarise

__all__ = [
    "DataOptions",
    "DataSummary",
    "Dataset",
    "Encoder",
    "EncodingOptions",
    "FederatedDataset",
    "Samples",
    "Shard",
    "as_samples",
    "check_site_file",
    "check_sites",
    "collect_federation",
    "create_dataset",
    "describe",
    "fit_encoder",
    "format_preprocessing",
    "load_federation",
    "load_site",
    "pool_target_moments",
    "read_inputs",
    "read_samples",
    "resolve_task",
    "save_samples",
    "summarise",
]
