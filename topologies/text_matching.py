"""Embeds each message with a sentence model, and prints it with the reference text that is nearest in meaning.

streamgpu run topologies/text_matching.py
streamgpu run topologies/text_matching.py --param source=messages.txt --param reference=topics.txt

To change the reference set as the job runs, give it a Parquet file, and write that again whenever you like:

python -m streamgpu.topologies.text_matching topics.txt topics.parquet
streamgpu run topologies/text_matching.py --param source=chat --param servers=localhost:9092 \\
    --param reference=topics.parquet
"""

import argparse
import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSpout, KafkaSpout, MemorySpout
from streamgpu.core.errors import missing_extra

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
"""The model ignores the rest of a longer text."""
TOKENS_AT_ONCE = 4096
MESSAGE = pa.schema({"text": pa.string()})

MADE_UP_TOPICS = ["I cannot log in", "My delivery is late", "I want a refund", "The app crashes", "Close my account"]
MADE_UP_MESSAGES = [
    "The parcel should have come on Monday and there is still no sign of it",
    "It keeps saying that my password is wrong",
    "Please give me my money back",
    "Every time I open it on my phone it freezes and quits",
    "How do I delete my profile for good?",
]


class Embedder:
    """A BERT sentence model in ONNX. `model` is its name on the Hugging Face hub, or a folder with the same files."""

    def __init__(self, model: str, gpu: bool = False) -> None:
        runtime, providers = _library("onnxruntime", "onnx-gpu" if gpu else "onnx"), ["CPUExecutionProvider"]
        runtime.disable_telemetry_events()
        if gpu:
            runtime.preload_dlls()
            providers.insert(0, "CUDAExecutionProvider")
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Other tasks need the cores.
        pooled = _with_pooling(_file(model, "onnx/model.onnx"))
        self.session = runtime.InferenceSession(pooled, options, providers, enable_fallback=False)
        if providers[0] not in self.session.get_providers():
            raise sg.DeviceError(f"ONNX Runtime could not start on a GPU. {missing_extra('That', 'onnx-gpu')}")
        self.tokenizer = _library("tokenizers", "text").Tokenizer.from_file(_file(model, "tokenizer.json")).compile()
        self.start, self.end = map(self.tokenizer.token_to_id, ("[CLS]", "[SEP]"))
        if self.start is None or self.end is None:
            raise sg.TopologyError(f'model "{model}" has no tokens [CLS] and [SEP], so it is no BERT model.')
        self.width = self.session.get_outputs()[0].shape[-1]

    def __call__(self, texts: pa.Array) -> pa.Array:
        """Return the mean of each text's token vectors, or null for null."""
        ids, firsts, lengths = self.tokens(texts.fill_null(""))
        vectors, order = np.empty((len(texts), self.width), np.float32), np.argsort(-lengths)
        while len(order):  # Texts of like length go together, since each is padded to the longest.
            rows, order = np.split(order, [TOKENS_AT_ONCE // lengths[order[0]]])
            places = np.arange(lengths[rows[0]])
            mask = places < lengths[rows, None]
            tokens = ids[np.minimum(firsts[rows, None] + places, len(ids) - 1)] * mask
            tokens[np.arange(len(rows)), lengths[rows] - 1] = self.end
            given: dict[str, NDArray[Any]] = {
                "input_ids": tokens,
                "attention_mask": mask.astype(np.int64),
                "token_type_ids": 0 * tokens,
                "token_weights": (mask / lengths[rows, None]).astype(np.float32)[:, None],
            }
            (means,) = self.session.run(None, {each.name: given[each.name] for each in self.session.get_inputs()})
            vectors[rows] = means[:, 0]
        return pa.FixedSizeListArray.from_arrays(vectors.ravel(), self.width, mask=texts.is_null())

    def tokens(self, texts: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Return the tokens of all the texts, where each text's begin, and how many it has, with a last one for [SEP].

        The library makes Python objects for each text that it is given, so it gets the whole batch as one text.
        """
        # BERT splits words at a bracket in any case. With the space, no "[CLS]" in a message can pass for ours.
        spaced = pc.replace_substring(texts.cast(pa.string()), "[", "[ ")
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], spaced), " [CLS] ")[0].as_py()
        encoded = self.tokenizer.encode(f"[CLS] {joined}", add_special_tokens=False, padding=None, truncation=None)
        ids = np.asarray(np.from_dlpack(encoded.ids_dlpack), np.int64)
        firsts = np.flatnonzero(ids == self.start)
        return ids, firsts, np.minimum(np.diff(firsts, append=len(ids)) + 1, MOST_TOKENS)


class Embed(sg.Bolt):
    """A bolt that adds the `embedding` of each `text`. It loads the model as it opens, so that it can be shipped."""

    def __init__(self, model: str, gpu: bool, width: int) -> None:
        self.model, self.gpu = model, gpu
        self.schema = MESSAGE.append(pa.field("embedding", pa.list_(pa.float32(), width)))

    def open(self, ctx: sg.Context) -> None:
        self.embedder = Embedder(self.model, self.gpu)

    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        out.emit({"text": batch["text"], "embedding": self.embedder(batch["text"])})


def build(
    source: str | None = None,
    servers: str | None = None,
    reference: str | None = None,
    model: str = MODEL,
    gpu: bool = False,
) -> sg.Topology:
    """`source` is a file with a message on each line or, with `servers`, a topic of JSON that has a "text".

    `reference` is a file with a text on each line, or a Parquet file that `main` wrote. By default both are made up.
    """
    topology, embedder = sg.Topology("text-matching"), Embedder(model)
    if source is None:
        messages = topology.spout("messages", MemorySpout(pa.table([MADE_UP_MESSAGES], schema=MESSAGE)))
    elif servers:
        messages = topology.spout("messages", KafkaSpout(source, servers=servers, schema=MESSAGE))
    else:
        messages = topology.spout("messages", FileSpout(source, format="text")).select(text=sg.col("line"))
    # One task is enough for one machine, since ONNX Runtime spreads each call over the cores.
    embedded = topology.bolt("embed", Embed(model, gpu, embedder.width), messages, parallelism=1)
    if reference is not None and reference.endswith(".parquet"):
        matched = embedded.nearest("embedding", reference, metric="cosine", ids="text", reload_every="5s")
    else:
        matched = embedded.nearest("embedding", reference_set(reference, embedder), metric="cosine", ids="text")
    matched = matched.with_columns(match=sg.col("neighbor"), similarity=1 - sg.col("distance"))
    matched.drop("embedding", "neighbor", "distance").sink("out", ConsoleSink())
    return topology


def reference_set(path: str | None, embedder: Embedder) -> pa.Table:
    try:
        lines = MADE_UP_TOPICS if path is None else Path(path).read_text(encoding="utf-8").split("\n")
    except (OSError, UnicodeError) as error:
        raise sg.TopologyError(f"the reference texts cannot be read: {error}") from None
    if not (texts := pa.array([line for line in lines if line.strip()], pa.string())):
        raise sg.TopologyError(f'"{path}" has no text. Give it one on each line.')
    return pa.table({"text": texts, "embedding": embedder(texts)})


def _with_pooling(path: str) -> bytes:
    """Return the model with one output: the sum of a text's token vectors, each times its entry of `token_weights`.

    So the tokens' vectors, which are nearly all of the bytes, never leave a GPU.
    """
    onnx = _library("onnx", "text")
    model, tensor, floats = onnx.load(path), onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    graph, states = model.graph, model.graph.output[0].name
    graph.input.append(tensor("token_weights", floats, [None, 1, None]))
    graph.node.append(onnx.helper.make_node("MatMul", ["token_weights", states], ["mean_of_tokens"]))
    graph.value_info.append(graph.output[0])  # It has the vectors' width, from which the runtime infers the mean's.
    del graph.output[:]
    graph.output.append(tensor("mean_of_tokens", floats, None))
    return bytes(model.SerializeToString())


def _file(model: str, name: str) -> str:
    if os.path.isdir(model):
        if not os.path.isfile(path := os.path.join(model, name)):
            raise sg.TopologyError(f'the folder of model "{model}" has no {name}.')
        return path
    try:
        return str(_library("huggingface_hub", "text").hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        raise sg.TopologyError(f'model "{model}" is no folder, and the hub did not give its {name}: {error}') from None


def _library(name: str, extra: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(name)
    except ImportError:
        raise sg.TopologyError(missing_extra("This job", extra)) from None


def main() -> None:
    import pyarrow.parquet as pq

    parser = argparse.ArgumentParser(description="Embeds the lines of a text file, as a reference set for the job.")
    parser.add_argument("texts")
    parser.add_argument("parquet")
    parser.add_argument("--model", default=MODEL)
    given = parser.parse_args()
    pq.write_table(reference_set(given.texts, Embedder(given.model)), f"{given.parquet}.partial")
    os.replace(f"{given.parquet}.partial", given.parquet)  # A running job sees the old file or the new, whole.


if __name__ == "__main__":
    main()
