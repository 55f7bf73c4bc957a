"""LoRA under Tunix's trainer, which trains only `nnx.LoRAParam`s."""

import jax
import optax
import pytest
from flax import nnx

from jax_msa import models
from tests.models.checkpoints import SELECTION, arrays
from tests.models.test_training import BATCH, changed, copy
from tests.support.layer_cases import assert_close


@pytest.mark.long
def test_peft_trainer_takes_the_steps_of_train_step(dense_folder):
    peft_trainer = pytest.importorskip("tunix.sft.peft_trainer")
    model = models.from_pretrained(dense_folder, **SELECTION)
    models.add_lora(model, rank=2)
    before, expected = arrays(model), copy(model)

    def loss(model, batch):
        language, index = model.losses(*batch[:2], segment_ids=batch.segment_ids, mode="sparse")
        return batch.mean(language) + batch.index_mean(index)

    config = peft_trainer.TrainingConfig(eval_every_n_steps=100, max_steps=2)
    trainer = peft_trainer.PeftTrainer(model, optax.sgd(0.1), config).with_loss_fn(loss)
    trainer.train([{"batch": BATCH}] * 2)

    assert {"query", "down", "index_query", "index_key"} <= changed(model, before)
    assert not {"base_module", "embedding", "attention_norm"} & changed(model, before)
    assert model.index_is_trained
    optimizer = nnx.Optimizer(expected, optax.sgd(0.1), wrt=nnx.LoRAParam)
    for _ in range(2):
        models.train_step(expected, optimizer, BATCH)
    jax.tree.map(assert_close, arrays(model), arrays(expected))
