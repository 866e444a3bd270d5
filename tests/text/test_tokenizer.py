import json

import pytest
from transformers import AutoTokenizer

from ragen_jax.errors import InputError
from ragen_jax.text.builtin import TAGS, train_tokenizer
from ragen_jax.text.chat import has_system_role
from ragen_jax.text.tokenizer import END_IDS_KEY, Tokenizer

CHAT = [{"role": "system", "content": "Play."}, {"role": "user", "content": "Box 2024 at √\n#_#"}]


@pytest.fixture
def folder(small_tokenizer, tmp_path):
    small_tokenizer("qwen").save(tmp_path)
    return tmp_path


def test_a_saved_tokenizer_loads_here_and_in_transformers(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "new")
    ours, theirs = Tokenizer.load(tmp_path / "new"), AutoTokenizer.from_pretrained(tmp_path / "new")
    chat = CHAT if has_system_role(tokenizer) else CHAT[1:]
    expected = tokenizer.encode(tokenizer.render_chat(chat, True))
    assert ours.encode(ours.render_chat(chat, True)) == expected
    assert theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == expected
    ends = tokenizer.settings.get(END_IDS_KEY, [theirs.eos_token_id])
    assert (ours.size, ours.eos_ids) == (len(theirs), ends)


def test_a_saved_tokenizer_names_only_the_inputs_of_a_decoder(folder):
    """Transformers 4 otherwise adds token_type_ids, which its `generate` refuses."""
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_files_saved_on_windows_read_the_same(folder):
    before = Tokenizer.load(folder)
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    after = Tokenizer.load(folder)
    assert (after.settings, after.token_bytes) == (before.settings, before.token_bytes)


def test_older_layouts_and_generation_end_ids_survive_saving(folder):
    (folder / "chat_template.jinja").unlink()
    templates = [
        {"name": "tools", "template": "x"},
        {"name": "default", "template": "{{ eos_token }}"},
    ]
    files = {
        "tokenizer_config.json": {"chat_template": templates},
        "special_tokens_map.json": {"eos_token": {"content": "</s>"}},
        "generation_config.json": {"eos_token_id": [5, 10**6]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    Tokenizer.load(folder).save(folder / "copy")
    copy = Tokenizer.load(folder / "copy")
    assert copy.render_chat(CHAT, False) == "</s>"
    assert copy.eos_ids == [5, *copy.encode("</s>")]


def test_templates_see_a_fixed_date(folder):
    (folder / "chat_template.jinja").write_text(
        "\n{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}"
        "{{ 'Today: ' + day }}"
    )
    assert Tokenizer.load(folder).render_chat(CHAT, False) == "\nToday: 26 Jul 2024"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "is missing"),
        ("tokenizer.json", b'{"model": ', "is not a valid tokenizer"),
        ("tokenizer_config.json", b"{", "line 1: not JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("chat_template.jinja", b"caf\xe9!", "line 1: not UTF-8"),
    ],
)
def test_bad_files_are_named(name, content, cause, folder):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name},? {cause}"):
        Tokenizer.load(folder)


def test_builtin_tokenizer_learns_phrases_and_spends_nothing_on_tags():
    tokenizer = train_tokenizer(["<think>box is up;</think><answer>Up || Left</answer>"] * 3, 999)
    ids = tokenizer.encode("box is up;</think><answer>Up || Left</answer>")
    pieces = ["box is up;", "</think>", "<answer>", "Up ||", " Left", "</answer>"]
    assert [tokenizer.decode([id_]) for id_ in ids] == pieces
    with_bracket = {token.decode() for token in tokenizer.token_bytes if b"<" in token}
    assert with_bracket == {"<", *TAGS}
    assert tokenizer.decode(tokenizer.encode("unseen: é\x00")) == "unseen: é\x00"
    assert tokenizer.render_chat(CHAT[:1], True) == "<|system|>Play.<|end|><|assistant|>"


def test_builtin_tokenizer_is_deterministic_and_keeps_to_its_size(random_texts):
    first, second = (train_tokenizer(random_texts(0)[::order], 400) for order in (1, -1))
    assert first.backend.to_str() == second.backend.to_str()
    assert first.size == 400
    with pytest.raises(InputError, match="at least 264"):
        train_tokenizer(["a"], 263)
