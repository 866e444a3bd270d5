"""Small random checkpoints of each family, made and read by transformers."""

import numpy as np

WINDOW = 7
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# With 16 dimensions a head, this keeps two frequencies, blends one and stretches the rest.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
_GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 40,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
# By `model_type`. Each has all that its family can have, and no value is a default.
SETTINGS = {
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"head_dim": 12, "rms_norm_eps": 1e-2, "max_window_layers": 2} | _WINDOWED,
    "llama": {"head_dim": 16, "rope_parameters": _LLAMA3_ROPE},
    "smollm3": {"no_rope_layers": [1, 0, 1]} | _WINDOWED,
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
}


def save_random(folder, model_type, vocab_size=96, tied=True, dtype="float32", shard="1GB"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tying = {"tie_word_embeddings": tied}
    settings = SMALL | SETTINGS[model_type] | tying | {"vocab_size": vocab_size}
    if model_type == "gemma3":
        images = {"vision_config": _VISION, "mm_tokens_per_image": 4}
        settings = {"text_config": settings} | images | tying
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    generator, is_gemma = torch.Generator().manual_seed(0), model_type.startswith("gemma")
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name and not is_gemma), 0.25, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)


def their_logits(folder, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        logits = model(torch.tensor(np.asarray(ids)).long()).logits.numpy()
    assert logits.std() > 0.5  # logits near zero would meet any absolute tolerance
    return logits
