"""Exported models, in transformers and PEFT."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from ragen_jax.build import split_weights
from ragen_jax.cli.main import main
from ragen_jax.config.loading import apply, flatten, load_python_config
from ragen_jax.errors import InputError
from ragen_jax.evaluation.models import open_checkpoint, open_model
from ragen_jax.mesh import make_mesh
from ragen_jax.models import lora
from ragen_jax.models.architecture import Architecture, RopeScaling
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.huggingface import weights
from ragen_jax.runs.checkpoints import Checkpoints, save_frozen
from ragen_jax.runs.folder import RunFolder
from ragen_jax.text.builtin import train_tokenizer
from tests.cli.small_run import train
from tests.engine.networks import plain_logits

pytestmark = pytest.mark.full

IDS = np.random.default_rng(0).integers(260, size=(2, 40)).tolist()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GEMMA = {
    "family": "gemma3_text",
    "activation": "gelu_tanh",
    "qk_norm": True,
    "sandwich_norms": True,
    "norm_offset": 1.0,
    "scaled_embedding": True,
    "query_scalar": 5,
    "rope_stretch": 8.0,
    "window": 9,
    "sliding_layers": (1,),
    "sliding_rope_theta": 50.0,
}


def our_logits(model):
    decoder = Decoder(model.architecture, lora_scale=model.lora_scale or 1.0)
    params = model.load(make_mesh(1), np.float32)
    return np.asarray(plain_logits(decoder, params, np.array(IDS)))


def their_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def check_exports(workdir, adapter):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    trained, base = (our_logits(open_checkpoint(RunFolder(workdir), x)) for x in ("latest", "0"))
    assert np.abs(trained - base).max() > 0.05
    assert main(["export", f"--workdir={workdir}", "--output=merged"]) == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert np.abs(their_logits(merged) - trained).max() < 1e-3
    if adapter:
        assert main(["export", f"--workdir={workdir}", "--output=adapter", "--adapter"]) == 0
        adapted = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
        own = np.s_[..., : trained.shape[-1]]  # PEFT adds rows for ids that only the tokenizer has
        assert np.abs(their_logits(adapted)[own] - trained).max() < 1e-3
        with adapted.disable_adapter():
            assert np.abs(their_logits(adapted)[own] - base).max() < 1e-3


def make_run(changes, architecture, tokenizer, params):
    """A run folder in which step 1 is step 0 with noise on what is trained."""
    config, folder = apply(load_python_config("bandit")[0], changes), RunFolder("run")
    folder.write_settings(flatten(config))
    folder.write_model(architecture, tokenizer)
    trained, frozen = split_weights(config, params)
    random = np.random.default_rng(0)
    noisy = jax.tree.map(lambda x: x + random.normal(0, 0.02, x.shape).astype("f"), trained)
    save_frozen(folder.checkpoints, frozen)
    with Checkpoints(folder.checkpoints, set, frozen, 1) as checkpoints:
        checkpoints.save(0, {"actor": trained})
        checkpoints.save(1, {"actor": noisy})


@pytest.mark.parametrize("rank", [0, 4])
def test_the_trained_builtin_model(rank):
    from transformers import AutoTokenizer

    changes = {"lora.rank": rank, "optimizer.actor_rate": 0.01, "diagnostics.collapse_every": 0}
    assert train("run", changes) == 0
    check_exports("run", adapter=bool(rank))
    chat = [{"role": "system", "content": "Pull one."}, {"role": "user", "content": "Arms:\n- A"}]
    ours, theirs = open_model("run").tokenizer, AutoTokenizer.from_pretrained("merged")
    ids = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    assert ids["input_ids"] == ours.encode(ours.render_chat(chat, True))


@pytest.mark.parametrize(
    "family",
    [
        {"qkv_bias": True, "family": "qwen2", "window": 9, "sliding_layers": (0,)},
        {"qk_norm": True, "family": "qwen3"},
        {"rope_scaling": RopeScaling(8.0, 1.0, 4.0, 16)},
        {"family": "smollm3", "unrotated_layers": (1,), "tied_head": False},
        GEMMA,
        GEMMA | {"window": 0, "sliding_layers": ()},
    ],
    ids=["qwen2", "qwen3", "llama3", "smollm3", "gemma3", "gemma3-no-window"],
)
def test_each_family_in_several_files(family, monkeypatch):
    monkeypatch.setattr(weights, "_FILE_BYTES", 30_000)
    shape = Architecture(300, 32, 2, 4, 2, 16, 48, 1e-3, 500.0, **family)
    params = Decoder(shape).initial_params(jax.random.key(0))
    changes = {"lora.rank": 3, "lora.alpha": 20, "lora.targets": "query,value,down"}
    make_run(changes, shape, train_tokenizer(["a b"], 300), params)
    check_exports("run", adapter=True)
    assert Path("merged/model.safetensors.index.json").exists()


def test_an_adapter_for_smollm2_names_its_base():
    model = open_model(SMOLLM2)
    params = model.load(make_mesh(1), lora.BASE_DTYPE)
    changes = {"model.path": SMOLLM2, "lora.rank": 4, "lora.alpha": 4}
    make_run(changes, model.architecture, model.tokenizer, params)
    check_exports("run", adapter=True)
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == SMOLLM2 and not Path("adapter/base").exists()


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"target_modules": "all-linear"}, None),
        ({"target_modules": ["k_proj"], "layers_to_transform": [1], "use_rslora": True}, None),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_made_by_peft(settings, refusal):
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=300, num_hidden_layers=2, **sizes)
    config.initializer_range = 0.2
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    train_tokenizer(["a b"], 300).save("base")
    adapter = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), adapter)
    adapted.save_pretrained("adapter")
    if refusal:
        with pytest.raises(InputError, match=refusal):
            our_logits(open_model("adapter"))
    else:
        assert np.abs(our_logits(open_model("adapter")) - their_logits(adapted)).max() < 1e-3
