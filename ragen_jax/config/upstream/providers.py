"""Upstream's `model_config` and `model_info`, as the `api` settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ragen_jax.config.upstream.given import Change, Given
from ragen_jax.errors import unknown

SECTION, CHOICE = "model_info", "model_config.model_name"

# Each one's OpenAI-compatible endpoint, and the variable of its key.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "together": ("https://api.together.xyz/v1", "TOGETHER_API_KEY"),
}
# What upstream's file lists.
_ENTRIES = {
    "gpt-4o": ("openai", "gpt-4o"),
    "claude-3.7": ("anthropic", "claude-3-7-sonnet-20250219"),
    "deepseek-r1": ("deepseek", "deepseek-reasoner"),
    "deepseek-v3": ("deepseek", "deepseek-chat"),
    "Qwen2.5-7B-Instruct": ("together", "Qwen/Qwen2.5-7B-Instruct-Turbo"),
    "Qwen2.5-72B-Instruct": ("together", "Qwen/Qwen2.5-72B-Instruct-Turbo"),
}
_FIELDS = ("provider_name", "model_name", "generation_kwargs", "api_key")
_LIMITS = ("max_tokens", "max_completion_tokens")


def endpoint(given: Given, settings: Mapping[str, Any]) -> Iterator[Change]:
    """For the entry that `CHOICE` names. `settings` are those given by our own names."""
    if (name := given.get(CHOICE)) is None:
        return
    entry = _entry(given, name := str(name))
    if entry.get("api_key"):
        raise given.fault(
            CHOICE,
            f"is {name}, whose entry has an api_key. A key is read only from the environment: "
            "remove it, and set the provider's variable or api.key_variable.",
        )
    if "api.url" not in settings:  # else the provider's key would go to another server
        if (provider := str(entry.get("provider_name"))) not in _PROVIDERS:
            problem = unknown("provider_name", provider, _PROVIDERS)
            raise given.fault(CHOICE, f"is {name}. {problem} For any other, give --api=URL.")
        yield CHOICE, "api.url", _PROVIDERS[provider][0]
        yield CHOICE, "api.key_variable", _PROVIDERS[provider][1]
    yield CHOICE, "api.model", str(entry.get("model_name") or name)
    options = dict(entry["generation_kwargs"])
    yield CHOICE, "api.max_tokens", options.pop("max_tokens", None) or 0
    if options.setdefault("temperature", None) is not None:
        yield CHOICE, "eval.temperature", options.pop("temperature")
    elif "eval.temperature" in settings:
        del options["temperature"]
    yield CHOICE, "api.options", json.dumps(options) if options else ""


def _entry(given: Given, name: str) -> dict[str, Any]:
    own, listed = given.entry(SECTION, name), _ENTRIES.get(name)
    if own is None and not listed:
        raise given.fault(CHOICE, f"is not in {SECTION}. {unknown('model', name, _ENTRIES)}")
    options = own.get("generation_kwargs") or {} if isinstance(own := own or {}, dict) else None
    if not isinstance(options, dict) or own.keys() - set(_FIELDS):
        raise given.fault(CHOICE, f"is {name}, whose entry may only have {', '.join(_FIELDS)}.")
    if not listed or "provider_name" in own:
        return own | {"generation_kwargs": options}
    usual = {"temperature": 0} | ({} if options.keys() & _LIMITS else {"max_tokens": 512})
    return dict(zip(_FIELDS, listed, strict=False)) | own | {"generation_kwargs": usual | options}
