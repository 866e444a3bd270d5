"""A chat that is put together turn by turn has the ids of transformers' whole chat."""

import pytest
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from ragen_jax.errors import InputError
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import Preamble, pack, parsed, write_call
from tests.chat.templates import FAMILIES, tokenizer_of

ROOM = 10**4
OURS = ("chatml", "base")
EVERY = [x if x in OURS else pytest.param(x, marks=pytest.mark.full) for x in FAMILIES]


def search(words: str, count: int = 3) -> str:
    """Looks words up.

    Args:
        words: What to look for.
        count: How many results to give.
    """


def said(role, content):
    return {"role": role, "content": content}


OPENING = [said("system", "Be brief."), said("user", "\nWho wrote Emma?")]
CALLS = [write_call("search", {"words": "Emma"}), write_call("search", {"words": 'é "x"'})]
RESULTS = [[said("tool", "A novel of 1815.")], [said("tool", "By Jane Austen.\n")]]
PREAMBLE = Preamble("Be brief.", [get_json_schema(search)])


def both(family, folder, replies, results, thinks=True, preamble=PREAMBLE):
    """Our ids and transformers', up to the reply after the last results."""
    (tokenizer := tokenizer_of(family)).save(folder)
    encoder, chat = ChatEncoder(tokenizer, thinks), list(OPENING)
    ours = encoder.prefix(preamble) + encoder.turn(pack(OPENING, preamble), ROOM)
    for reply, answers in zip(replies, results, strict=True):
        ours += encoder.reply(reply) + encoder.turn(pack(answers), ROOM)
        chat += [parsed(reply), *answers]
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat,
        tools=[search],
        add_generation_prompt=True,
        enable_thinking=thinks,
        date_string="26 Jul 2024",
    )
    return ours, theirs["input_ids"]


@pytest.mark.parametrize("system", ["Be brief.", None])
@pytest.mark.parametrize("family", [x for x in EVERY if getattr(x, "values", "") != ("qwen3",)])
def test_two_calls_in_turn(family, system, tmp_path):
    ours, theirs = both(family, tmp_path, CALLS, RESULTS, preamble=PREAMBLE._replace(system=system))
    assert ours == theirs


@pytest.mark.parametrize("family", [*OURS, pytest.param("qwen2_5", marks=pytest.mark.full)])
def test_two_calls_in_one_reply(family, tmp_path):
    ours, theirs = both(family, tmp_path, ["\n".join(CALLS)], [RESULTS[0] + RESULTS[1]])
    assert ours == theirs


@pytest.mark.full
def test_qwen3_thinks_before_each_call(tmp_path):
    replies = [f"<think>\nStep {n}.\n</think>\n\n{call}" for n, call in enumerate(CALLS)]
    ours, theirs = both("qwen3", tmp_path, replies, RESULTS)
    assert ours == theirs


@pytest.mark.full
def test_qwen3_differs_only_by_the_empty_think_blocks_that_it_drops_from_earlier_replies(tmp_path):
    tokenizer, empty = tokenizer_of("qwen3"), "<think>\n\n</think>\n\n"
    ours, theirs = map(tokenizer.decode, both("qwen3", tmp_path, CALLS, RESULTS, thinks=False))
    assert ours.count(empty) == 3 and ours.replace(empty, "", 2) == theirs


@pytest.mark.parametrize("family", EVERY)
def test_content_injects_no_control_token(family):
    tokenizer, (special, _, added) = tokenizer_of(family), FAMILIES[family]
    encoder, attack = ChatEncoder(tokenizer, True), "".join(special + added) * 2
    control = set(tokenizer.backend.get_added_tokens_decoder())
    for role, preamble in (("tool", None), ("user", None), ("user", Preamble())):
        ids, clean = (
            encoder.turn(pack([said(role, x)], preamble), ROOM) for x in (attack, "Fine.")
        )
        assert [x for x in ids if x in control] == [x for x in clean if x in control]
        assert attack in tokenizer.decode(ids)


def test_a_template_without_tools_is_refused(tmp_path):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (file := tmp_path / "plain.jinja").write_text(plain)
    encoder = ChatEncoder(tokenizer_of("chatml").with_template(str(file)), False)
    assert encoder.prefix(Preamble("Be brief."))
    with pytest.raises(InputError, match=r"model\.chat_template=tools"):
        encoder.prefix(PREAMBLE)
