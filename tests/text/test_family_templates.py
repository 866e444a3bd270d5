"""Gemma's and SmolLM3's chats, put together turn by turn, against transformers' whole chat."""

import datetime
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from ragen_jax.errors import InputError
from ragen_jax.models.huggingface import locate_model
from ragen_jax.text.codec import Codec, build_codec
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import Preamble, pack, parsed, write_call
from ragen_jax.text.parse import opening_tag
from ragen_jax.text.span import stack_rows, take, to_list
from ragen_jax.text.tokenizer import TEMPLATE_DATE, Tokenizer

ROOM, SYSTEM = 10**4, "Push the box."
MESSAGES = ["Player at (1, 2)\n\n#_√#\n  <table>", "Reward: -0.1\n\t#P_#"]
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]
CALL = write_call("search", {"words": 'é "x"'})
# It has SmolLM3's ways: a switch in the system prompt, and no place for `tool_calls`.
SWITCHED = (
    "{% if tools %}Put a call in <tool_call> tags.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.replace('/think', '') if m.role == 'system' else m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture(
    params=[
        "no system role",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("gemma3", "smollm3")),
    ]
)
def pair(request, small_tokenizer, tmp_path, monkeypatch):
    """Our tokenizer, and transformers' ids of a chat on the day that our templates see."""
    calendar = SimpleNamespace(now=lambda: TEMPLATE_DATE)
    folder, tokenizer = tmp_path, small_tokenizer("gemma")
    if request.param == "gemma3":  # TRL's package has a copy of Google's template
        templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
        tokenizer = tokenizer.with_template(str(templates / "gemma3.jinja"))
    tokenizer.save(folder)
    if request.param == "smollm3":
        folder = locate_model("HuggingFaceTB/SmolLM3-3B", weights=False)
    theirs = AutoTokenizer.from_pretrained(folder)

    def their_ids(chat, **options):
        if request.param == "no system role":
            chat = [said("user", f"{SYSTEM}\n\n{chat[1]['content']}"), *chat[2:]]
        with monkeypatch.context() as patch:
            patch.setattr(chat_template_utils, "datetime", calendar)
            return theirs.apply_chat_template(chat, add_generation_prompt=True, **options).input_ids

    return Tokenizer.load(folder), their_ids


@pytest.mark.parametrize("thinks", [True, False])
def test_two_turns_on_the_device(pair, thinks):
    (tokenizer, their_ids), tag = pair, opening_tag(thinks)
    codec = build_codec(tokenizer, instructions=[SYSTEM], alphabet="√", enable_think=thinks)
    assert codec.tables is not None and codec.is_end[codec.after_reply.data[0]]
    encoded = jax.jit(Codec.encode)(codec, stack_rows([x.encode() for x in MESSAGES], np.uint8))
    first, second = (to_list(take(encoded, row)) + to_list(codec.before_reply) for row in (0, 1))
    opening = to_list(take(codec.system_prefixes, 0)) + first
    ours = opening + tokenizer.encode("\nUp") + to_list(codec.after_reply) + second

    chat = [said("system", SYSTEM), said("user", MESSAGES[0])]
    chat += [said("assistant", f"{tag}\nUp"), said("user", MESSAGES[1])]
    expected = their_ids(chat, enable_thinking=thinks) + tokenizer.encode(tag)
    assert tokenizer.decode(ours) == tokenizer.decode(expected)
    # A forced tag and a sampled reply are never merged, so only the ids around them must agree.
    assert opening[:-1] == expected[: len(opening) - 1]
    assert ours[-len(second) :] == expected[-len(second) :]


@pytest.mark.parametrize("start", ["", "\n"])
def test_two_turns_in_the_chat_format(pair, start):
    (tokenizer, their_ids), preamble = pair, Preamble(SYSTEM)
    encoder, later = ChatEncoder(tokenizer, False), [said("user", MESSAGES[1])]
    opening = [said("system", SYSTEM), said("user", start + MESSAGES[0])]
    ours = encoder.prefix(preamble) + encoder.turn(pack(opening, preamble), ROOM)
    ours += encoder.reply("Up") + encoder.turn(pack(later), ROOM)
    assert ours == their_ids([*opening, said("assistant", "Up"), *later], enable_thinking=False)


@pytest.mark.full
@pytest.mark.parametrize("pair", ["smollm3"], indirect=True)
def test_smollm3_calls_a_tool(pair):
    (tokenizer, their_ids), preamble = pair, Preamble(SYSTEM, TOOLS)
    encoder, result = ChatEncoder(tokenizer, True), [said("tool", "A novel.")]
    opening, reply = (
        [said("system", SYSTEM), said("user", "Emma?")],
        f"<think>\nHm.\n</think>\n{CALL}",
    )
    ours = encoder.prefix(preamble) + encoder.turn(pack(opening, preamble), ROOM)
    ours += encoder.reply(reply) + encoder.turn(pack(result), ROOM)
    assert ours == their_ids([*opening, said("assistant", reply), *result], tools=TOOLS)
    assert f"{TEMPLATE_DATE:%d %B %Y}" in tokenizer.decode(ours)
    assert f"{datetime.date.today():%d %B %Y}" not in tokenizer.decode(ours)


def test_a_template_with_a_switch_keeps_the_think_tags_and_the_calls(small_tokenizer):
    base = small_tokenizer("qwen")
    tokenizer = Tokenizer(base.backend, base.settings | {"chat_template": SWITCHED})
    rendered = tokenizer.render_chat([said("system", "<think>a</think>/think.")], False)
    assert rendered == "<|im_start|>system\n<think>a</think>.<|im_end|>\n"
    encoder = ChatEncoder(tokenizer, True)
    assert tokenizer.decode(encoder.written(parsed(f"Yes.\n{CALL}"))) == f"Yes.\n{CALL}<|im_end|>"


def test_gemma_needs_our_template_for_tools(small_tokenizer):
    tokenizer, preamble = small_tokenizer("gemma"), Preamble(SYSTEM, TOOLS)
    with pytest.raises(InputError, match=r"model\.chat_template=tools"):
        ChatEncoder(tokenizer, False).prefix(preamble)
    encoder = ChatEncoder(tokenizer.with_template("tools"), False)
    assert '"search"' in tokenizer.decode(encoder.prefix(preamble))
    assert tokenizer.decode(encoder.reply(CALL)) == f"{CALL}<eos>"
