import shutil
import zipfile
from pathlib import Path

import pytest
import toys
import yaml
from helpers import TESTS, TOY, command, fit

import trainer
from trainer import UsageError
from trainer.config.secrets import redact

SECRET = "s3cr3t-0f-the-t3st"
MODEL = ["model._target_=test_secrets.gated_model", "train.time_limit=1e-6"]
given = []


def gated_model(token=None, url=None, cache=None, **options):
    given.append(token or url)
    return toys.Net(**options)


def assert_nowhere(secret, capsys):
    assert secret not in "".join(capsys.readouterr())
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert any(path.suffix == ".yaml" for path in files)
    for path in files:
        assert secret.encode() not in path.read_bytes(), path
        if path.suffix == ".pt":  # the search above sees all that is in it
            assert {entry.compress_type for entry in zipfile.ZipFile(path).infolist()} == {zipfile.ZIP_STORED}


def stored_model():
    return yaml.safe_load(Path("run/config.yaml").read_text())["model"]


@pytest.mark.parametrize(
    ("key", "written"),
    [
        ("token", "${oc.env:HF_TOKEN}"),
        ("token", "${oc.env:MINE}"),
        ("url", "https://me:${oc.env:HF_TOKEN}@localhost/m"),
    ],
)
def test_a_credential_from_the_environment_is_stored_as_its_reference_and_read_again(key, written, monkeypatch, capsys):
    variable = "MINE" if "MINE" in written else "HF_TOKEN"
    monkeypatch.setenv(variable, SECRET)
    monkeypatch.setenv("MODEL_CACHE", "/scratch/models2")
    overrides = [*MODEL, f"+model.{key}='{written}'", "+model.cache=${oc.env:MODEL_CACHE}"]
    assert command(*overrides, "--cfg", "job") == 0
    fit("run", *overrides)
    assert SECRET in given[-1]
    assert (stored_model()[key], stored_model()["cache"]) == (written, "/scratch/models2")

    monkeypatch.setenv(variable, f"renewed-{SECRET}")
    trainer.fit(["resume=run", "train.time_limit=1e-6"])
    assert f"renewed-{SECRET}" in given.pop()
    trainer.load("run")
    assert f"renewed-{SECRET}" in given.pop()
    assert_nowhere(SECRET, capsys)
    monkeypatch.delenv(variable)
    with pytest.raises(UsageError, match=rf"model\.{key} .* {variable}, which is not set"):
        trainer.fit(["resume=run"])


def test_a_typed_credential_is_hidden_and_asked_for_again(capsys):
    same = [*MODEL, f"+model.token={SECRET}", "resume=auto"]
    assert command(*same, "--cfg", "job") == 0
    assert [fit("run", *same)["step"] for _ in range(2)] == [1, 2]
    assert (given[-1], stored_model()["token"]) == (SECRET, "REDACTED")
    with pytest.raises(UsageError, match=r"model\.token holds a credential"):
        trainer.fit(["resume=run"])
    trainer.fit(["resume=run", f"model.token=new-{SECRET}", "train.time_limit=1e-6"])
    assert given[-1] == f"new-{SECRET}"
    trainer.load("run")
    assert given[-1] is None
    assert command(f"model.token={SECRET}") == 2  # the message repeats the override
    assert_nowhere(SECRET, capsys)


def test_a_credential_in_a_file_serves_the_same_command_again(tmp_path):
    conf = shutil.copytree(TESTS / "conf", tmp_path / "conf")
    with (conf / "model" / "net.yaml").open("a") as file:
        file.write("token: written-in-a-file\n")
    for _ in range(2):
        trainer.fit(["--config-dir", str(conf), *TOY[2:], *MODEL, "resume=auto", "hydra.run.dir=run"])
        assert (given.pop(), stored_model()["token"]) == ("written-in-a-file", "REDACTED")


def leaking_task(token, **options):
    def task(model, batch):
        if model.training:
            raise PermissionError(f"the service does not know {token}")
        return toys.Classification()(model, batch)

    return task


def test_an_error_that_repeats_a_credential_is_stored_and_shown_without_it(capsys):
    secret = "0nly-in-this-t3st"
    assert command("hydra.run.dir=run", "task._target_=test_secrets.leaking_task", f"+task.token={secret}") == 1
    assert "the service does not know REDACTED" in Path("run/error.txt").read_text()
    assert_nowhere(secret, capsys)


@pytest.mark.parametrize(
    ("shown", "hidden"),
    [
        ({"data": {"password": 1234, "apiKey": "k"}}, {"data": {"password": "REDACTED", "apiKey": "REDACTED"}}),
        ({"neptune_token": "ab12cd34", "copy": "is ab12cd34"}, {"neptune_token": "REDACTED", "copy": "is REDACTED"}),
        ({"secrets": {"openai": "ab12cd34", "user": "me"}}, {"secrets": {"openai": "REDACTED", "user": "me"}}),
        ({"password": "postgres", "path": "/postgres"}, {"password": "REDACTED", "path": "/postgres"}),
        ({"sets": [{"aws_secret_access_key": "x"}]}, {"sets": [{"aws_secret_access_key": "REDACTED"}]}),
        ("postgres://me:pw@localhost/db", "postgres://me:REDACTED@localhost/db"),
        ("postgres://me:p/w@x@localhost/db", "postgres://me:REDACTED@localhost/db"),
        ("postgres://me:p'w@localhost/db", "postgres://me:REDACTED@localhost/db"),
        ("postgres://me:12?w@localhost/db", "postgres://me:REDACTED@localhost/db"),
        ("http://localhost:80/a@b", "http://localhost:80/a@b"),
        ({"sas": "sv=2022&sig=aBc%3D"}, {"sas": "sv=2022&sig=REDACTED"}),
        ({"smtp_pass": "ab12cd34", "two_pass": "yes"}, {"smtp_pass": "REDACTED", "two_pass": "yes"}),
        ({"api_keys": ["one", "two"]}, {"api_keys": ["REDACTED", "REDACTED"]}),
        (["--password", "word", "--user", "me"], ["--password", "REDACTED", "--user", "me"]),
        ("http://localhost/a?token=abcdefg&b=1", "http://localhost/a?token=REDACTED&b=1"),
        (["+data.password=two words"], ["+data.password=REDACTED"]),
        (["+model={token: abcdefg, width: 2}"], ["+model={token: REDACTED, width: 2}"]),
        (["+model.token='${oc.env:A,abcdefg}'"], ["+model.token='REDACTED'"]),
        ("no access for hf_" + "aB" * 17, "no access for REDACTED"),
    ],
)
def test_credentials_are_known_by_name_or_shape(shown, hidden):
    assert redact(shown) == hidden == redact(hidden)


def test_what_only_sounds_like_a_credential_is_kept(monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", __file__)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    kept = {
        "tokenizer": "distilbert/distilgpt2",
        "sample_tokens": 240,
        "eos_token": "end_of_sentence_1",
        "image_placeholder_token": "<|reserved_special_token_0|>",
        "pool": {"token": "cls"},
        "pad_token_id": 0,
        "use_auth_token": True,
        "token": None,
        "label_key": "segmentation_mask_v2",
        "head": "Wav2Vec2ForSequenceClassification",
        "weights": "https://localhost/a/resolve/0123456789abcdef0123456789abcdef01234567/model.bin?download=true",
        "credentials": __file__,
        "error": "unexpected token: something",
        "url": "http://localhost:8000/a@b",
        "lines": ["data.tokenizer=chars", "log.sample_tokens=240", "+model.token=null", "+a.token=${oc.env:HF_TOKEN}"],
    }
    assert redact(kept) == kept


PLANTED = {
    "+openai_key=sk-pl4nted0ne": "pl4nted0ne",
    "+blob='https://localhost/c/data.bin?sv=2024&sig=plantedTwo%3D'": "plantedTwo",
    "+dsn='Server=localhost;uid=me;pwd=planted3;db=a'": "planted3",
    "+notify=https://hooks.localhost/services/T0/B0/plantedfour": "plantedfour",
    "+ping='https://localhost/p?u=9fX2kQ7mZ4pL8vB3nR6tY1wD'": "9fX2kQ7mZ4pL8vB3nR6tY1wD",
    "+azure=${oc.env:AZURE_SAS}": "plantedfive",
    "+aws=${oc.env:IN_BASE64}": "k3J9aQz7Lm2X",
    "+both='a ${azure} b'": "plantedfive",
    "+service=glpat-Zx8Qw3Er7Ty1Ui5Op9As2Df6": "Zx8Qw3Er7Ty1",
}


def test_no_planted_credential_is_stored_and_a_url_is_uploaded_as_its_host(monkeypatch, capsys):
    monkeypatch.setenv("AZURE_SAS", "plantedfive")
    monkeypatch.setenv("IN_BASE64", "/k3J9aQz7Lm2Xp8Rt5Vw1Yb4Nc6Hd0Fg/Se2Ui9O")
    plain = "+source=https://localhost/private/set.tar"
    assert command("hydra.run.dir=run", *PLANTED, plain, "wandb.mode=offline", "wandb.upload_best=true") == 0
    for secret in PLANTED.values():
        assert_nowhere(secret, capsys)
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["both"], stored["source"]) == ("a ${oc.env:AZURE_SAS} b", plain.partition("=")[2])
    uploads = [path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file()]
    assert sum(b"https://localhost/REDACTED" in content for content in uploads) >= 2  # the record and the checkpoint
    assert not any(b"private/set" in content for content in uploads)


def test_a_setting_from_the_environment_is_read_again_and_may_not_change(monkeypatch):
    for name, value in (("KIND", "a"), ("WIDTH", "8"), ("PRECISION", "fp32")):
        monkeypatch.setenv(name, value)
    settings = ["+model.url=${oc.env:KIND}", "model.width='${oc.decode:${oc.env:WIDTH}}'", "+model.cache=a"]
    fit("run", *MODEL, *settings, "hardware.precision=${oc.env:PRECISION}")
    assert [stored_model()[key] for key in ("url", "width", "cache")] == ["${oc.env:KIND}", 8, "a"]
    assert trainer.fit(["resume=run", "train.time_limit=1e-6"])["step"] == 2
    assert (given[-1], stored_model()["url"]) == ("a", "${oc.env:KIND}")
    monkeypatch.setenv("KIND", "encoder-base-v2")
    with pytest.raises(UsageError, match=r"changed model\.url: \$KIND"):
        trainer.fit(["resume=run"])
    with pytest.raises(UsageError, match="Set KIND as it was"):
        trainer.load("run")
    monkeypatch.delenv("PRECISION")
    with pytest.raises(UsageError, match="PRECISION, which is not set"):
        trainer.fit(["resume=run"])


def test_a_value_is_no_credential_for_looking_random():
    values = {"label_key": "imagenet1klabels", "path": "s3://b/fineweb10BTgpt2tok2024v3/train"}
    assert redact({"data": values}) == {"data": values}
