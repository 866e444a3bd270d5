"""The host side of a tokenizer: its files, its chat template and the bytes of every token."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ragen_jax.errors import InputError
from ragen_jax.files import user_path
from ragen_jax.names import CALL, END_CALL, METHOD_TAGS
from ragen_jax.reading import MB, read_json, read_text
from ragen_jax.text.parse import ANSWER, END_THINK, STOP, THINK

# Some templates print today's date, which would change the prompt of a run resumed tomorrow.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
# Where `save` keeps the EOS ids of generation_config.json, a file that belongs to the model.
END_IDS_KEY = "generation_end_ids"
OWN_TEMPLATE = "tools"  # what model.chat_template calls the one beside this file
_TAG_END, _SHIELDED_TAG = "/think>", "/\ufdd1think>"  # with a noncharacter


class Tokenizer:
    """`backend` is tokenizer.json; `settings` is tokenizer_config.json, chat template included."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        backend = _with_visible_tags(backend)
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.settings = dict(settings)
        self.size: int = max(backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, folder: str | Path) -> "Tokenizer":
        folder = Path(folder)
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{path} is missing. Use a model folder that has a tokenizer.json.")
        source = read_text(path, 256 * MB)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is not a valid tokenizer: {error}") from error
        if backend.get_vocab_size() == 0:
            raise InputError(f"{path} has an empty vocabulary.")
        return cls(backend, _read_settings(folder))

    def with_template(self, name: str) -> "Tokenizer":
        """With `OWN_TEMPLATE`, or the chat template in this file. An empty name changes nothing."""
        if not name:
            return self
        path = Path(__file__).with_name("tools.jinja") if name == OWN_TEMPLATE else user_path(name)
        template = read_text(path, MB)
        changed = Tokenizer(self.backend, self.settings | {"chat_template": template})
        greeting = [{"role": "user", "content": "Hello"}]
        try:
            if not template or "Hello" not in changed.render_chat(greeting, True):
                raise InputError("It does not show a user's message.")
        except InputError as error:
            raise InputError(
                f"model.chat_template is {path}, which cannot be used. {error}"
            ) from error
        return changed

    def save(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # A model-specific class would make transformers rebuild the pre-tokenizer its own way.
        settings = self.settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        # In transformers 4 that class would add token_type_ids, which `generate` refuses.
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        files = {
            "tokenizer.json": self.backend.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=2),
            "chat_template.jinja": settings.get("chat_template"),
        }
        for name, content in files.items():
            if content:
                (folder / name).write_text(content, encoding="utf-8")

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with special tokens recognised and none added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_plain(self, text: str) -> list[int]:
        """The ids of untrusted `text`: what looks like a special token stays text."""
        return self._plain_backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(id_) for id_ in ids], skip_special_tokens=False)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool, **options: Any
    ) -> str:
        if not self.settings.get("chat_template"):
            raise InputError(
                "The tokenizer has no chat template. Use an instruction-tuned model, "
                "or set model.chat_template to `tools` or to a Jinja file."
            )
        # Importing transformers takes seconds, which `--help` should not pay.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self.named_tokens | options
        try:
            result: Any = render_jinja_template(
                [list(map(_shielded, messages))],
                chat_template=_fixed_date_macro() + self.settings["chat_template"],
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"The tokenizer's chat template failed: {error}") from error
        [rendered], _ = result
        return rendered.replace(_SHIELDED_TAG, _TAG_END)

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as templates refer to them."""
        values = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.settings.items()
            if name.endswith("_token")
        }
        return {name: value for name, value in values.items() if isinstance(value, str)}

    @property
    def eos_ids(self) -> list[int]:
        named = self.backend.token_to_id(self.named_tokens.get("eos_token", ""))
        candidates = [named, *self.settings.get(END_IDS_KEY, [])]
        return sorted({id_ for id_ in candidates if isinstance(id_, int) and 0 <= id_ < self.size})

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id stands for in running text: nothing, for a special token."""
        decoder = self.backend.decoder
        byte_level = isinstance(decoder, tokenizers.decoders.ByteLevel)
        to_latin1 = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}
        table = [b""] * self.size

        def decoded(token: str) -> bytes:
            # Decoders drop the space before a text's first token, so another goes first.
            return (decoder.decode(["a", token])[1:] if decoder else token).encode()

        for token, id_ in self.backend.get_vocab(with_added_tokens=False).items():
            if byte_level:
                table[id_] = token.translate(to_latin1).encode("latin-1", errors="ignore")
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                table[id_] = bytes.fromhex(token[3:5])
            else:
                table[id_] = decoded(token)
        for id_, added in self.backend.get_added_tokens_decoder().items():
            # Gemma's runs of spaces are added tokens, and are written with SentencePiece's mark.
            spelling = added.content.encode() if byte_level else decoded(added.content)
            table[id_] = b"" if added.special else spelling
        return table

    @functools.cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend


def _with_visible_tags(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A special token spells nothing, so a tag that replies are read by must not be one."""
    tags = {THINK, END_THINK, ANSWER, STOP, CALL, END_CALL, *METHOD_TAGS}
    if not any(
        x.special and x.content in tags for x in backend.get_added_tokens_decoder().values()
    ):
        return backend
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["special"] &= token["content"] not in tags
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def _shielded(message: Mapping[str, Any]) -> dict[str, Any]:
    """SmolLM3's template takes "/think" out of a system prompt as a switch, even from the tag."""
    if message.get("role") != "system" or not isinstance(content := message.get("content"), str):
        return dict(message)
    return {**message, "content": content.replace(_TAG_END, _SHIELDED_TAG)}


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    invisible = [
        byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD
    ]
    return [chr(256 + invisible.index(b)) if b in invisible else chr(b) for b in range(256)]


def _fixed_date_macro() -> str:
    """Shadows `strftime_now` inside a template, since transformers passes it no functions."""
    values = {f"%{code}": TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBcdHIjmMpSxXyY"}
    values |= {"%-d": str(TEMPLATE_DATE.day), "%-m": str(TEMPLATE_DATE.month)}
    filters = "".join(f"|replace({field!r}, {value!r})" for field, value in values.items())
    return "{% macro strftime_now(pattern) %}{{ pattern" + filters + " }}{% endmacro %}\n"


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_json(folder / "tokenizer_config.json")
    for name, token in _read_json(folder / "special_tokens_map.json").items():
        if name.endswith("_token") and settings.get(name) is None:
            settings[name] = token["content"] if isinstance(token, dict) else token
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = read_text(folder / "chat_template.jinja", MB)
    elif isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template}
        settings["chat_template"] = named.get("default")
    generation = _read_json(folder / "generation_config.json") or _read_json(folder / "config.json")
    end_ids = generation.get("eos_token_id")
    if end_ids is not None:
        settings.setdefault(END_IDS_KEY, end_ids if isinstance(end_ids, list) else [end_ids])
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    """An optional file's settings."""
    return read_json(path) if path.is_file() else {}
