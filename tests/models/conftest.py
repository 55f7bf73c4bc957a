import pytest

from jax_msa import models
from tests.models.checkpoints import SELECTION, write_checkpoint
from tests.support.layer_cases import exact_and_quick  # noqa: F401


@pytest.fixture(scope="session")
def dense_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def model(dense_folder):
    """Shared, so no test may change it. Its starting index stands for a trained one."""
    model = models.from_pretrained(dense_folder, **SELECTION)
    model._untrained_checksum = None
    return model
