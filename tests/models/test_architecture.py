import dataclasses
import json

import pytest

from ragen_jax.errors import InputError
from ragen_jax.models.architecture import Architecture, RopeScaling
from ragen_jax.models.huggingface import read_architecture
from tests.cli.small_run import ROOT

CONFIG = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
PLAIN = Architecture(
    40, 32, layers=3, heads=4, kv_heads=4, head_dim=8, mlp_width=48, tied_head=False
)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
SCALED = {"rope_theta": 5e5, "rope_scaling": RopeScaling(8, 1, 4, 64)}
WINDOW = {"model_type": "qwen2", "sliding_window": 16, "max_window_layers": 0}
QWEN2 = {"family": "qwen2", "qkv_bias": True}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"model_type": "gemma3_text"}


@pytest.fixture
def read(tmp_path):
    def write_and_read(changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return read_architecture(tmp_path)

    return write_and_read


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_scaling": None, "head_dim": None, "_name_or_path": "Qwen/Qwen3"}, {}),
        ({"num_key_value_heads": 2, "head_dim": 6}, {"kv_heads": 2, "head_dim": 6}),
        ({"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {"tied_head": True, "norm_eps": 0.1}),
        (WINDOW | {"use_sliding_window": False}, QWEN2),
        (WINDOW | {"use_sliding_window": True, "max_window_layers": 3}, QWEN2),
        (
            WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
            QWEN2 | {"window": 16, "sliding_layers": (1, 2)},
        ),
        ({"model_type": "qwen3"}, {"family": "qwen3", "qk_norm": True, "head_dim": 128}),
        ({"rope_scaling": {"type": "linear", "factor": 8}}, {"rope_stretch": 8}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, {"rope_theta": 1e6}),
        ({"rope_theta": 5e5, "rope_scaling": LLAMA3}, SCALED),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, SCALED),
    ],
)
def test_fields_are_read(read, changes, expected):
    assert read(changes) == dataclasses.replace(PLAIN, **expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "'gemma2'.*gemma3, gemma3_text, llama, qwen2, qwen3, smollm3"),
        ({"model_type": ["llama"]}, "model_type=.*one of these types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "type='yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        (WINDOW | {"layer_types": [SLIDING] * 3}, "use_sliding_window=None. It must be true"),
        ({"layer_types": [FULL, FULL, SLIDING]}, "a family that has sliding windows"),
        (GEMMA | {"layer_types": [FULL, SLIDING]}, "each of 3 layers"),
        (GEMMA | {"layer_types": [FULL, FULL, "linear_attention"]}, "linear_attention"),
        (GEMMA | {"sliding_window": 0}, "sliding_window=0"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        (GEMMA | {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        (GEMMA | {"rope_parameters": {SLIDING: {"rope_type": "linear"}}}, "rope_type='linear'"),
        ({"model_type": "gemma3", "text_config": "gemma3_text"}, "text_config='gemma3_text'"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers=.*for 3 layers"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": None}, "lacks the field 'model_type'"),
        ({"hidden_size": None}, "lacks the field 'hidden_size'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks the field 'low_freq_factor'"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor=1"),
        ({"rope_scaling": "llama3"}, "rope_scaling='llama3'"),
        ({"layer_types": 3}, "layer_types=3"),
        ({"vocab_size": "40"}, "vocab_size='40'"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"head_dim": 7}, "head_dim=7"),
        ({"rms_norm_eps": -1}, "rms_norm_eps=-1"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings='false'"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused_by_name(read, changes, named):
    with pytest.raises(InputError, match=f"^model.path.*{named}"):
        read(changes)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_run_stored_without_its_family_gets_it_back(read, family):
    shape = read({"model_type": family, "rope_scaling": LLAMA3})
    names = json.loads((ROOT / "tests/stored/format_1/architecture.json").read_text())
    stored = {name: dataclasses.asdict(shape)[name] for name in names}
    assert "family" not in stored and Architecture.from_stored(stored) == shape


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = json.dumps(CONFIG, indent=2)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_architecture(tmp_path) == PLAIN


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "cannot be read"),
        (b'{\n"model_type": ', "line 2: not JSON"),
        (b"\x80abc", "not UTF-8"),
        (b"[]", "JSON object"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, content, named):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"config.json.*{named}"):
        read_architecture(tmp_path)
