"""The names that settings choose from. They stand apart so that settings need no JAX."""

GIGPO_MODES = ("mean_norm", "mean_std_norm")  # as its authors' code names them
NORMALIZATIONS = ("identity", "mean", "mean_std", "asym_clip")
AGGREGATIONS = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum")
GRADIENT_BUCKETS = 6  # of groups, by the spread of their returns
KL_ESTIMATORS = ("k1", "k2", "k3")

SCORE = "final_score"  # an environment's measure of this name is shown beside its success

FILTER_STRATEGIES = ("top_k", "top_k_abs", "top_p", "min_p")
FILTER_TYPES = ("largest", "smallest")
TOP_P_MODES = ("linear", "softmax")
LOSS_SCALINGS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}  # powers of the share of groups kept

REMAT_POLICIES = ("none", "elementwise", "full")
TUNINGS = ("cpu", "accelerator")
CARDS = ("h100", "a100", "a100-40gb", "l4", "t4")
# Each linear layer that can have an adapter, and its name in transformers and PEFT.
LORA_MODULES = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
LORA_TARGETS = tuple(LORA_MODULES)

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
# What a method's own replies are read by. A tokenizer must spell these, and not hide them.
METHOD_TAGS = ("<strategy>", "</strategy>", "<judgment>", "</judgment>")

FORMATS = ("ragen", "chat")
CONTEXT_MODES = ("full", "limited_multi_turn", "single_turn")


def has_window(mode: str, window: int, max_turns: int) -> bool:
    """Whether a context mode ever forgets or rewords a turn."""
    return mode == "single_turn" or (mode != "full" and 0 < window < max_turns)


SPLITS = ("val", "train")  # whose levels an evaluation plays
EVAL_METHODS = ("plain", "react", "reflexion")
SCRIPTS = ("solver", "random")  # the agents that need no model
