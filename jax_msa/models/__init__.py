"""Whole Llama- and Qwen-family decoders with sparse attention. They need the `models` extra."""

from jax_msa.models.batch import Batch
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CheckpointError
from jax_msa.models.generation import generate
from jax_msa.models.loading import from_config, from_pretrained, is_converted, locate
from jax_msa.models.lookups import with_lookups
from jax_msa.models.lora import add_lora, merge_lora
from jax_msa.models.optimizer import make_optimizer
from jax_msa.models.retrieval import measure_retrieval
from jax_msa.models.saving import save_pretrained
from jax_msa.models.tokenizer import Tokenizer
from jax_msa.models.training import train_step

__all__ = [
    "Batch",
    "CheckpointError",
    "Decoder",
    "Tokenizer",
    "add_lora",
    "from_config",
    "from_pretrained",
    "generate",
    "is_converted",
    "locate",
    "make_optimizer",
    "measure_retrieval",
    "merge_lora",
    "save_pretrained",
    "train_step",
    "with_lookups",
]
