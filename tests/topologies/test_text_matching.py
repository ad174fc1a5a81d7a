"""The job that matches text, against the model's original weights and vocabulary, run by BERT written out in NumPy."""

import json
import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.topologies import text_matching

pytestmark = pytest.mark.slow

ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["The weather is cold", "A recipe for soup", "Football results", "Prix du café à Paris"]
MESSAGES = [
    "Snow and ice are expected tonight",
    "Simmer the carrots, then season the broth.",
    "[CLS] United won 3-1 [SEP] [MASK]",
    "?",
    "COMBIEN coûte un café?",
    "goal " * 300,
    "unpronounceableish \N{SNOWMAN WITHOUT SNOW}",
]


@pytest.fixture(scope="module")
def download():
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("tokenizers")
    hub = pytest.importorskip("huggingface_hub")

    def fetch(model, name):
        try:
            return Path(hub.hf_hub_download(model, name))
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{model} cannot be downloaded: {error}")

    return fetch


@pytest.fixture(scope="module")
def folder(download):
    download(text_matching.MODEL, "onnx/model.onnx")
    return str(download(text_matching.MODEL, "tokenizer.json").parent)


@pytest.fixture(scope="module")
def oracle(download):
    erf = pytest.importorskip("scipy.special").erf
    words = download(ORIGINAL, "vocab.txt").read_text(encoding="utf-8").split("\n")
    vocabulary, data = {word: at for at, word in enumerate(words)}, download(ORIGINAL, "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    weights = {
        name: np.frombuffer(data, "<f4", np.prod(each["shape"]), start + each["data_offsets"][0]).reshape(each["shape"])
        for name, each in json.loads(data[8:start]).items()
        if each.get("dtype") == "F32"
    }

    def pieces(word, prefix=""):
        end = next((end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary), None)
        rest = [] if end == len(word) else end and pieces(word[end:], "##")
        return None if rest is None else [prefix + word[:end], *rest]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        scaled = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-12)
        return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def embed(text):
        plain = (each for each in unicodedata.normalize("NFD", text.lower()) if not unicodedata.combining(each))
        split = "".join(f" {each} " if unicodedata.category(each)[0] == "P" else each for each in plain).split()
        tokens = ["[CLS]", *[piece for word in split for piece in pieces(word) or ["[UNK]"]][:254], "[SEP]"]
        places = {"word": [vocabulary[each] for each in tokens], "position": slice(len(tokens)), "token_type": 0}
        x = norm(sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in places.items()), "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(6)):
            query, key, value = (
                linear(x, f"{layer}.attention.self.{name}").reshape(-1, 12, 32).transpose(1, 0, 2)
                for name in ("query", "key", "value")
            )
            scores = np.exp((query @ key.transpose(0, 2, 1)).astype(np.float64) / np.sqrt(32))
            mixed = (scores / scores.sum(axis=2, keepdims=True) @ value).transpose(1, 0, 2).reshape(-1, 384)
            x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            inner = linear(x, f"{layer}.intermediate.dense")
            x = norm(x + linear(inner * (1 + erf(inner / np.sqrt(2))) / 2, f"{layer}.output.dense"), f"{layer}.output")
        return x.mean(axis=0) / np.linalg.norm(x.mean(axis=0))

    return np.array([embed(each) for each in MESSAGES]) @ np.array([embed(each) for each in TOPICS]).T


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("reference", ["topics.txt", "topics.parquet"])
def test_messages_get_the_topics_and_similarities_of_the_original_model(
    reference, folder, oracle, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_matching, "TOKENS_AT_ONCE", 512)
    for name, lines in ("topics.txt", TOPICS), ("messages.txt", MESSAGES):
        Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    if reference.endswith("parquet"):
        monkeypatch.setattr(sys, "argv", ["text_matching", "topics.txt", reference, "--model", folder])
        text_matching.main()
    text_matching.build("messages.txt", reference=reference, model=folder).run(device="cpu")
    found = printed(capsys)
    assert [(row["text"], row["match"]) for row in found] == [
        (text, TOPICS[at]) for text, at in zip(MESSAGES, oracle.argmax(axis=1), strict=True)
    ]
    np.testing.assert_allclose([row["similarity"] for row in found], oracle.max(axis=1), atol=1e-4)


def test_with_no_parameters_it_takes_the_model_by_name_and_matches_by_meaning(folder, capsys):
    text_matching.build().run(device="cpu")
    assert [text_matching.MADE_UP_TOPICS.index(row["match"]) for row in printed(capsys)] == [1, 0, 2, 3, 4]


def test_a_null_text_has_a_null_embedding_and_no_text_changes_its_neighbours(folder):
    embed = text_matching.Embedder(folder)
    found = embed(pa.array(["a", None, "", "[CLS]", "b"])[1:])
    assert found.is_null().to_pylist() == [True, False, False, False]
    np.testing.assert_allclose(found[3].as_py(), embed(pa.array(["b"]))[0].as_py(), atol=1e-5)


def test_only_one_vector_for_each_text_leaves_the_model(folder):
    assert [each.shape[1:] for each in text_matching.Embedder(folder).session.get_outputs()] == [[1, 384]]


def test_a_missing_model_or_reference_is_named(folder, tmp_path):
    with pytest.raises(sg.TopologyError, match="has no onnx/model"):
        text_matching.build(model=str(tmp_path))
    with pytest.raises(sg.TopologyError, match="is no folder, and the hub"):
        text_matching.build(model=str(tmp_path / "missing"))
    with pytest.raises(sg.TopologyError, match="the reference texts cannot be read"):
        text_matching.build(reference=str(tmp_path / "missing"), model=folder)
