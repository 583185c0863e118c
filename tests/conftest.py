"""Hypothesis settings, environment variables and fixtures that all tests share."""

import os

import pytest
from hypothesis import HealthCheck, settings
from support.images import write_class_directories

import recordio
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Dummy credentials, and settings that keep third-party libraries off the network.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # the emulator has no gRPC
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_ETAG_TIMEOUT="60",  # a very large value in the environment overflows the selector
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds Ray to loopback
    TFDS_DISABLE_GCS="1",
    HF_HUB_OFFLINE="1",
    TF_CPP_MIN_LOG_LEVEL="3",
    JAX_PLATFORMS="cpu",
)

LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "PMI_RANK",
    "OMPI_COMM_WORLD_RANK",
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty directory that replaces the user's cache directory."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RECORDIO_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def clear_epoch_registry():
    """Start every pipeline at epoch 0, even if an earlier test iterated over an equal one."""
    EPOCH_REGISTRY.clear()


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """Unset the variables from which distribute() detects the rank."""
    for name in LAUNCHER_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["interpreted", "compiled"])
def execution_mode(request, monkeypatch):
    """Run the test with the framing kernels interpreted, and again with them compiled."""
    max_seconds = float("inf") if request.param == "interpreted" else 0
    monkeypatch.setattr("recordio.kernels.compiler.jit.INTERPRETER_SECONDS", max_seconds)


@pytest.fixture
def converted_directory(tmp_path):
    """The output directory of convert_images() for the classes "ant", "bee" and "cat"."""
    source_directory = write_class_directories(tmp_path / "train2017", 0, "ant", "bee", "cat")
    output_directory = tmp_path / "out"
    recordio.convert_images(source_directory, output_directory)
    return output_directory


@pytest.fixture
def decoded_image_indices(monkeypatch):
    """A list to which the index of each decoded image within its batch is appended."""
    from recordio.features.images.batch_decoder import ImageBatchDecoder

    indices = []
    original_decode = ImageBatchDecoder.decode

    def record_and_decode(decoder, start, stop, spec):
        indices.extend(range(start, stop))
        return original_decode(decoder, start, stop, spec)

    monkeypatch.setattr(ImageBatchDecoder, "decode", record_and_decode)
    return indices
