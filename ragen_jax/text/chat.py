"""The constant parts of a chat, found by rendering the model's template around placeholders."""

from ragen_jax.errors import InputError
from ragen_jax.text.parse import THINK, opening_tag
from ragen_jax.text.tokenizer import Tokenizer

SYSTEM_MARK, USER_MARK, REPLY_MARK, NEXT_MARK = (f"Placeholder{n}x" for n in range(4))


def first_prompt(
    tokenizer: Tokenizer, instruction: str, message: str, enable_think: bool, chat: bool = False
) -> str:
    """All that the model reads before its first reply, any forced tag included."""
    if not instruction:
        messages = _chat(("user", message))
    elif has_system_role(tokenizer):
        messages = _chat(("system", instruction), ("user", message))
    else:
        messages = _chat(("user", f"{instruction}\n\n{message}"))
    prompt = tokenizer.render_chat(
        messages, add_generation_prompt=True, enable_thinking=enable_think
    )
    # Templates of reasoning models open the think block themselves.
    if not chat and prompt.rstrip().endswith(THINK):
        prompt = prompt.rstrip().removesuffix(THINK)
    return prompt + opening_tag(enable_think, chat)


def system_prefix_ids(tokenizer: Tokenizer, instruction: str, enable_think: bool) -> list[int]:
    """From the start of the chat to the start of the first message."""
    system_prefix, _ = _around(
        first_prompt(tokenizer, instruction, USER_MARK, enable_think), USER_MARK
    )
    return _encode_before_message(tokenizer, system_prefix)


def before_reply_ids(tokenizer: Tokenizer, enable_think: bool, chat: bool = False) -> list[int]:
    """From the end of a user's message through any forced tag."""
    prompt = first_prompt(tokenizer, SYSTEM_MARK, USER_MARK, enable_think, chat)
    return tokenizer.encode(_around(prompt, USER_MARK)[1])


def request_ids(tokenizer: Tokenizer, request: str, tag: str, enable_think: bool) -> list[int]:
    """As `before_reply_ids`, with `request` added to the message and `tag` forced."""
    _, rest = _around(first_prompt(tokenizer, SYSTEM_MARK, USER_MARK, enable_think), USER_MARK)
    return tokenizer.encode(request + rest.removesuffix(opening_tag(enable_think)) + tag)


def after_reply_ids(tokenizer: Tokenizer) -> list[int]:
    """From the end-of-turn token after a reply to the start of the next message."""
    # The reply has no think block and is not the last message, so no template rewrites it.
    chat = _chat(("user", USER_MARK), ("assistant", REPLY_MARK), ("user", NEXT_MARK))
    _, rest = _around(tokenizer.render_chat(chat, add_generation_prompt=True), REPLY_MARK)
    between, _ = _around(rest, NEXT_MARK)
    ids = _encode_before_message(tokenizer, between.lstrip())
    if not ids or ids[0] not in tokenizer.backend.get_added_tokens_decoder():
        raise InputError(
            f"The chat template follows a reply with {between!r}, which does not start with an "
            "end-of-turn token. Use a template that ends every reply with a special token."
        )
    return ids


def _chat(*messages: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


def has_system_role(tokenizer: Tokenizer) -> bool:
    """Templates without one either refuse a system message or leave it out."""
    chat = _chat(("system", SYSTEM_MARK), ("user", USER_MARK))
    try:
        return SYSTEM_MARK in tokenizer.render_chat(chat, add_generation_prompt=True)
    except InputError:
        return False


def _around(rendered: str, mark: str) -> tuple[str, str]:
    if rendered.count(mark) != 1:
        raise InputError(
            f"The chat template must show each message once, but it gave {rendered!r}. "
            "Use a template that supports several turns."
        )
    before, after = rendered.split(mark)
    return before, after


def _encode_before_message(tokenizer: Tokenizer, header: str) -> list[int]:
    """White space is cut differently before a word than at the end of a text, so add a word."""
    *ids, last = tokenizer.encode(header + "A")
    return ids if tokenizer.token_bytes[last] == b"A" else tokenizer.encode(header)
