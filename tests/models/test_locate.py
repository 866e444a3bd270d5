import fnmatch
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from ragen_jax.errors import InputError
from ragen_jax.models.huggingface import locate_model


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    download = mock.Mock(return_value=str(tmp_path / "snapshot"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return download


def test_a_folder_wins_over_the_hub_id_of_the_same_name(hub, tmp_path):
    (tmp_path / "owner/model").mkdir(parents=True)
    assert locate_model("owner/model") == tmp_path / "owner/model"
    hub.assert_not_called()


@pytest.mark.parametrize("with_weights", [False, True])
def test_only_the_files_in_use_are_downloaded(hub, tmp_path, with_weights):
    text = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    weights = {"model.safetensors", "model-1-of-2.safetensors", "model.safetensors.index.json"}
    unused = {"pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors", "README.md"}
    assert locate_model("owner/model", weights=with_weights) == tmp_path / "snapshot"
    patterns = hub.call_args.kwargs["allow_patterns"]
    fetched = {name for p in patterns for name in fnmatch.filter(text | weights | unused, p)}
    assert fetched == (text | weights if with_weights else text)


@pytest.mark.parametrize(
    "path",
    ["", "bultin", "./gone", "../gone", "/gone/x", "~/gone", "a/b/c", "runs/typo", "a/b.gguf"],
)
def test_a_missing_folder_never_goes_to_the_hub(hub, tmp_path, path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match="not an existing folder") as caught:
        locate_model(path)
    assert f"model.path={path!r}" in str(caught.value)
    hub.assert_not_called()


def test_a_file_is_refused(tmp_path):
    (tmp_path / "config.json").touch()
    with pytest.raises(InputError, match=r"is a file\. Give a folder"):
        locate_model("config.json")


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (errors.GatedRepoError("403", response=mock.MagicMock()), "Request access"),
        (errors.RepositoryNotFoundError("404", response=mock.MagicMock()), "private model"),
        (errors.LocalEntryNotFoundError("not cached\nmore"), "HF_HUB_OFFLINE"),
        (ConnectionError("reset"), "the connection"),
    ],
)
def test_hub_failures_name_the_setting_the_value_and_the_fix(hub, error, fix):
    hub.side_effect = error
    with pytest.raises(InputError, match=f"^model.path='owner/model'.*{fix}.*$"):
        locate_model("owner/model")
