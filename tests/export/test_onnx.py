"""`hf-prune export --format onnx`. Tracing takes seconds, so each model here stands for several cases."""

import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hf_prune.export.onnx
from hf_prune import MagnitudeConfig, PruningError, RandomConfig, apply_pruning
from hf_prune.cli.main import main
from hf_prune.export import samples
from hf_prune.export.onnx import writing
from hf_prune.export.onnx.attention import fuse_attention
from hf_prune.export.onnx.int8 import Scales, quantized
from tests import tiny, tiny_media

EXPORT = ["export", "model", "--format=onnx", "--output=out"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(graph, **inputs):
    session = onnxruntime.InferenceSession(graph if isinstance(graph, str) else ir.to_proto(graph).SerializeToString())
    for wanted in session.get_inputs():
        if wanted.name.startswith("past"):
            inputs[wanted.name] = np.zeros((len(inputs["decoder_input_ids"]), wanted.shape[1], 0, wanted.shape[3]), "f")
    outputs = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))


@torch.no_grad()
def test_whisper_without_some_sublayers():
    model = tiny.build("whisper", encoder_layers=1, decoder_layers=1)
    apply_pruning(model, RandomConfig(sparsity=0.4, structure="layer"), [tiny.inputs(model)]).save_pretrained("model")
    assert main(EXPORT) == 0
    inputs = tiny.inputs(model, rows=6)
    encoded = run("out/encoder.onnx", input_features=inputs["input_features"])
    found = run("out/decoder.onnx", decoder_input_ids=inputs["decoder_input_ids"], **encoded)
    np.testing.assert_allclose(found["logits"], model(**inputs).logits, atol=1e-5)


@torch.no_grad()
def test_a_masked_vision_model_in_bfloat16_goes_to_int8(capsys):
    model, processor = tiny.build("vit", num_hidden_layers=1, dtype=torch.bfloat16), tiny_media.build("vit")[1]
    for part in (apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit", layout="masked")), processor):
        part.save_pretrained("model")
    assert main([*EXPORT, "--quantize=int8"]) == 0
    assert Scales.PER_BLOCK.value in capsys.readouterr().out  # made-up images cannot vouch for the other kind
    pictures = [tiny_media.picture(seed) for seed in range(7)]
    inputs = transformers.AutoProcessor.from_pretrained("out")(pictures, return_tensors="pt")
    np.testing.assert_allclose(run("out/model.onnx", **inputs)["logits"], model.float()(**inputs).logits, atol=0.02)


@pytest.fixture(scope="module")
def traced():
    """A tagger whose attention gives one feature that is far larger than the rest, its graphs, and batches."""
    torch.manual_seed(0)
    config = tiny.build("bert", num_hidden_layers=1, hidden_size=256, num_labels=5).config
    model = transformers.AutoModelForTokenClassification.from_config(config, attn_implementation="eager").eval()
    layer = model.bert.encoder.layer[0]
    with torch.no_grad():
        layer.attention.self.value.bias[0] = 100
        layer.attention.output.dense.weight[:, 0] = 0
        graphs = writing.traced_graphs(model, samples.tracing_batches(model, tiny.tokenizer()))
    return model.requires_grad_(False), graphs, samples.made_up_batches(model, tiny.tokenizer())


def test_outliers_are_evened_out_or_else_get_blocks_or_else_are_refused(traced, monkeypatch):
    assert Scales.PER_CHANNEL.value in writing.write_int8(*traced, Path(), list(Scales))
    monkeypatch.setattr(writing, "_peaks", lambda *_: {"model": {}})
    assert Scales.PER_BLOCK.value in writing.write_int8(*traced, Path(), list(Scales))
    with pytest.raises(PruningError, match="int8 changes this model too much"):
        writing.write_int8(*traced, Path(), [Scales.PER_CHANNEL])


def test_fused_attention_gives_the_same_outputs(traced):
    model, graphs, (padded, _) = traced
    fuse_attention(graph := graphs["model"].clone())
    assert "Softmax" not in {node.op_type for node in graph.graph}
    np.testing.assert_allclose(run(graph, **padded)["logits"], model(**padded).logits, atol=1e-4)


def test_a_graph_that_differs_from_the_model_is_not_written(traced, monkeypatch, capsys):
    model, graphs, _ = traced
    for part in (type(model)(model.config), tiny.tokenizer()):
        part.save_pretrained("model")
    monkeypatch.setattr(writing, "traced_graphs", lambda *_: graphs)
    assert main(EXPORT) == 1
    assert "other outputs than the model" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.parametrize("scales", list(Scales))
def test_onnx_runtime_runs_int8_on_its_fast_kernels(scales, traced):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(ir.to_proto(quantized(traced[1]["model"], scales)).SerializeToString(), options)
    operators = [node.op_type for node in ir.load("optimized.onnx").graph]
    assert sum(map(operators.count, ("MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"))) == 6
    assert "SkipLayerNormalization" not in operators


@given(st.integers(1, 150), st.integers(16, 40), st.sampled_from(Scales), st.booleans(), st.integers(0, 99))
def test_int8_stays_within_its_rounding(width, outputs, scales, is_tied, seed):
    """An embedding, then a linear layer with a masked row. Tied to the embedding, it reads that transposed."""
    rng = np.random.default_rng(seed)
    table, weight = (rng.normal(size=(rows, width)).astype("f") for rows in (1024, outputs))
    table[0] = weight[0] = 0
    tape, ids = ir.tape.Tape(), ir.val("ids", ir.DataType.INT64, [5])
    embeddings, weights = tape.initializer(ir.tensor(table), "table"), tape.initializer(ir.tensor(weight), "weight")
    hidden = tape.op("Gather", [embeddings, ids])
    if is_tied:
        result = tape.op("MatMul", [hidden, tape.op("Transpose", [embeddings], {"perm": [1, 0]})])
    else:
        result = tape.op("Gemm", [hidden, weights], {"transB": 1})
    result.name, result.dtype = "y", ir.DataType.FLOAT
    graph = ir.Graph([ids], [result], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 20})
    small = quantized(ir.Model(graph, ir_version=10), scales)
    assert not {"table", "weight"} & small.graph.initializers.keys()
    x, w = table[chosen := rng.integers(1024, size=5)], table if is_tied else weight
    bound = width * np.abs(x).max() * np.abs(w).max() * (1 / 126 + 1 / 254 + 1 / 254) * 1.02
    assert np.abs(run(small, ids=chosen)["y"] - x @ w.T).max() <= bound


def mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=260, hidden_size=16, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        (lambda: [tiny.build("granitemoe")], [], "granitemoe is a mixture of experts"),
        (lambda: tiny_media.build("clip"), [], "CLIPModel cannot be exported to ONNX: it reads both"),
        (lambda: [mamba()], [], "another state than keys and values"),
        (lambda: [tiny.build("resnet")], ["--quantize=int8"], "mostly convolutions"),
        (lambda: [tiny.build("resnet")], [], "without its processor"),
        (lambda: [tiny.build("bert")], ["--quantize=int4"], "not 'int4'"),
        (lambda: [tiny.build("bert")], ["--text-column=text"], "need --check-data"),
        (lambda: [tiny.build("bert"), tiny.tokenizer()], ["--check-data=./missing.txt"], "missing.txt"),
        (lambda: [tiny.build("bert")], ["--output=model", "--overwrite"], "would replace"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_tracing(parts, options, message, monkeypatch, capsys):
    monkeypatch.setattr(writing, "trace", lambda *_: pytest.fail("traced"))
    for part in parts():
        part.save_pretrained("model")
    assert main([*EXPORT, *options]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_a_missing_library_is_named(monkeypatch, capsys):
    tiny.build("bert").save_pretrained("model")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, writing.__name__)
    monkeypatch.delattr(hf_prune.export.onnx, "writing")
    assert main(EXPORT) == 1
    assert ".[onnx]" in capsys.readouterr().err
