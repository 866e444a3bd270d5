"""From a random checkpoint of each newer family, through training, to an export."""

import json
from pathlib import Path

import numpy as np
import pytest

from ragen_jax.cli.main import main
from ragen_jax.evaluation.models import open_model
from ragen_jax.text.builtin import train_tokenizer
from tests.cli.small_run import records, train
from tests.cli.test_export import check_exports, our_logits, their_logits
from tests.models.checkpoints import save_random
from tests.text.gemma import gemma_like

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:This tokenizer runs on the host")]

CORPUS = ["You are playing a bandit game. Choose the arm with the higher reward, and answer."]
# A random model earns no reward, so the entropy bonus is what moves it.
SETTINGS = {
    "model.path": "start",
    "model.dtype": "float32",
    "warm_start.steps": 0,
    "rollout.max_context": 320,
    "train.steps": 2,
    "train.groups": 2,
    "train.group_size": 4,
    "train.minibatch": 8,
    "algorithm.estimator": "grpo",
    "algorithm.entropy_coef": 1.0,
    "filter.value": 1.0,
    "filter.include_zero": True,
    "filter.skip_tied_batch": False,
    "optimizer.actor_rate": 0.01,
    "diagnostics.collapse_every": 0,
}


def save_start(model_type):
    """In bfloat16, as they are published. Gemma's tokenizer has one id more than its model."""
    is_gemma = model_type.startswith("gemma")
    tokenizer = gemma_like(CORPUS) if is_gemma else train_tokenizer(CORPUS, 300)
    save_random("start", model_type, tokenizer.size - is_gemma, dtype="bfloat16")
    tokenizer.save("start")


@pytest.mark.parametrize(
    ("model_type", "rank", "tuning"),
    [("gemma3_text", 0, "accelerator"), ("gemma3", 4, "cpu"), ("smollm3", 4, "accelerator")],
)
def test_train_evaluate_and_export(model_type, rank, tuning):
    save_start(model_type)
    assert train("run", SETTINGS | {"lora.rank": rank, "model.tuning": tuning}) == 0
    gaps = [x["train/log_prob_gap"] for x in records(Path("run"))[1:]]
    assert len(gaps) == 2 and max(gaps) < 1e-4
    assert main(["eval", "--workdir=run"]) == 0

    check_exports("run", adapter=bool(rank))
    trained = open_model("run")
    assert open_model("merged").architecture == trained.architecture
    if rank:
        settings = json.loads(Path("adapter/adapter_config.json").read_text())
        assert settings["base_model_name_or_path"] == str(Path("start").resolve())
        assert np.abs(our_logits(open_model("adapter")) - our_logits(trained)).max() < 1e-4


def test_an_adapter_that_peft_made_for_all_of_a_multimodal_gemma():
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    save_start("gemma3")
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained("start", dtype=torch.float32)
    (adapted := peft.get_peft_model(base, adapter)).save_pretrained("adapter")
    assert any("vision_tower" in name and "lora" in name for name in adapted.state_dict())
    assert np.abs(our_logits(open_model("adapter")) - their_logits(adapted)).max() < 1e-3
