"""Export to GGUF and the search for a file size. Those tests that run llama.cpp are skipped without it."""

import json
import shutil

import gguf
import pytest
import sentencepiece
import transformers

from hf_prune import PruningError, RandomConfig, apply_pruning, quantize
from hf_prune.cli.main import main
from hf_prune.export import gguf as exporter
from hf_prune.export.gguf.search_results import Candidate, SizeSearch
from hf_prune.export.gguf.tools import CONVERTER, LlamaCpp
from hf_prune.export.samples import SENTENCES
from tests import tiny

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on the PATH")
SHAPES = {"hidden_size": 256, "num_hidden_layers": 1, "vocab_size": 330, "initializer_range": 0.05}
FEWER_EXPERTS = RandomConfig(sparsity=0.25, structure="expert", layout="portable")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A text, and a SentencePiece tokenizer: the converter refuses a BPE tokenizer that it does not know."""
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "secret-text.txt").write_text("\n".join(f"{n} \\n {text}" for n in range(4) for text in SENTENCES))
    options = {"vocab_size": SHAPES["vocab_size"], "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=folder / "secret-text.txt", model_prefix=folder / "tokenizer", **options
    )
    return folder


def save(model, files, folder):
    model.save_pretrained(folder)
    shutil.copy(files / "tokenizer.model", folder)
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)


def moe():
    return tiny.build("granitemoe", intermediate_size=256, num_local_experts=8, **SHAPES)


@needs_llama_cpp
def test_a_portable_moe_is_quantized_with_an_importance_matrix_and_runs(files, tmp_path, capsys):
    name = save(apply_pruning(moe(), FEWER_EXPERTS), files, tmp_path / "model")
    options = [
        "--quantize",
        "q4_k_m",
        "--calibration",
        str(files / "secret-text.txt"),
        "--output",
        str(tmp_path / "out"),
    ]
    assert main(["export", name, "--format", "gguf", *options]) == 0
    printed = capsys.readouterr().out
    assert "16 bits: the same top choice in" in printed and "Q4_K_M: " in printed and "It continues" in printed
    assert "larger type" not in printed
    assert [file.name for file in (tmp_path / "out").glob("[!.]*")] == ["model.gguf"]
    reader = gguf.GGUFReader(tmp_path / "out/model.gguf")
    assert reader.fields["granitemoe.expert_count"].contents() == 6
    assert reader.fields["quantize.imatrix.entries_count"].contents() > 0
    assert gguf.GGMLQuantizationType.Q4_K in {tensor.tensor_type for tensor in reader.tensors}
    written = (tmp_path / "out/model.gguf").read_bytes()
    assert b"secret" not in written and str(tmp_path).encode() not in written


@needs_llama_cpp
def test_a_file_that_predicts_otherwise_is_not_written(files, tmp_path, monkeypatch, capsys):
    name = save(tiny.build("llama", intermediate_size=256, **SHAPES), files, tmp_path / "model")
    other = tiny.build("llama", seed=1, intermediate_size=256, **SHAPES)
    monkeypatch.setattr(
        exporter, "load_convertible", lambda _: (other, transformers.AutoTokenizer.from_pretrained(name))
    )
    assert main(["export", name, "--format", "gguf", "--output", str(tmp_path / "out")]) != 0
    assert "does not run this model as transformers does" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


@needs_llama_cpp
def test_the_search_prunes_where_no_type_fits_and_not_where_one_does(files, tmp_path, capsys):
    name, text = save(moe(), files, tmp_path / "model"), str(files / "secret-text.txt")
    amounts = ["--sizes", "0.9MB", "3MB", "--sparsities", "0.5", "--quantize", "Q4_0", "Q8_0"]
    data = [
        "--calibration",
        text,
        "--eval-text",
        text,
        "--set",
        "calibration_length=64",
        "--heal",
        "samples=8",
        "length=32",
    ]
    assert main(["sweep", name, "--format", "gguf", *amounts, *data, "--output", str(tmp_path / "out")]) == 0
    printed, best = capsys.readouterr().out, json.loads((tmp_path / "out/results.json").read_text())["best"]
    assert "In 0.9MB, pruning wins: fisher at 50% in Q4_0" in printed
    assert "In 3MB, quantisation alone wins, so do not prune: unpruned in Q8_0" in printed
    for size, limit in (("0.9MB", 9e5), ("3MB", 3e6)):
        assert (tmp_path / f"out/model-{size}.gguf").stat().st_size == best[size]["size"] <= limit
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".gguf", ".json", ".md", ".png"}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: apply_pruning(moe(), RandomConfig(sparsity=0.3, structure="unit")), [], "--layout portable"),
        (lambda: quantize(apply_pruning(moe(), FEWER_EXPERTS), "int8"), [], "is quantized"),
        (lambda: tiny.build("bert"), [], "Only causal language models"),
        (moe, ["--quantize", "Q4_KM"], "Q4_K_M"),
        (moe, ["--quantize", "IQ2_XXS"], "needs an importance matrix"),
        (moe, ["--quantize", "Q8_0", "--calibration", "python"], "has no use"),
    ],
)
@needs_llama_cpp
def test_refusals_come_before_any_conversion(build, options, message, files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporter, "Conversion", None)
    name = save(build(), files, tmp_path / "model")
    assert main(["export", name, "--format", "gguf", *options, "--output", str(tmp_path / "out")]) != 0
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_missing_llama_cpp_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PruningError, match=r"llama-quantize is not on the PATH\. To install it: git clone") as error:
        LlamaCpp()
    assert "\n" not in str(error.value)


def test_the_converter_is_found_in_the_source_folder_and_its_failure_is_shown(tmp_path, monkeypatch):
    (programs := tmp_path / "build/bin").mkdir(parents=True)
    for name in ("quantize", "imatrix", "perplexity", "completion"):
        (programs / f"llama-{name}").touch(0o755)
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(PruningError, match=f"its {CONVERTER} is not on the PATH"):
        LlamaCpp()
    (tmp_path / CONVERTER).write_text("raise SystemExit('unknown architecture')")
    with pytest.raises(PruningError, match="unknown architecture"):
        LlamaCpp().run(CONVERTER, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "gguf"], "Give --sizes"),
        (["--format", "gguf", "--sizes", "0.5"], "with their unit"),
        (["--format", "gguf", "--sizes", "1MB"], "--eval-text"),
        (["--format", "gguf", "--sizes", "1MB", "--budget", "kl=1"], "takes no --budget"),
        (["--format", "gguf", "--sizes", "1MB", "--methods", "sparsegpt"], "no GGUF file smaller"),
        (["--quantize", "Q4_0"], "needs --format gguf"),
    ],
)
def test_a_search_refuses_what_it_cannot_use(options, message, tmp_path, capsys):
    assert main(["sweep", "model", *options, "--output", str(tmp_path / "out")]) != 0
    assert message in capsys.readouterr().err


def test_each_size_gets_its_own_verdict():
    rows = [(None, 0, "IQ2_XXS", 300, 0.9), ("fisher", 0.25, "IQ2_M", 290, 0.5), (None, 0, "Q4_K_M", 700, 0.02)]
    search = SizeSearch({"100B": 100, "300B": 300, "700B": 700}, [Candidate(*r[:4], {"a": (r[4], 0.0)}) for r in rows])
    none, pruned, alone = map(search.verdict, search.sizes)
    assert none == "Nothing fits in 100B."
    assert "pruning wins: fisher at 25% in IQ2_M" in pruned and "Quantisation alone: unpruned in IQ2_XXS" in pruned
    assert "quantisation alone wins" in alone and "Best pruned: fisher" in alone
