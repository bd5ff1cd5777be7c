import copy
import functools
import json

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from hf_prune import (
    FisherConfig,
    GateConfig,
    MagnitudeConfig,
    PruningError,
    apply_pruning,
    calibrate,
    pruning_report,
    restore_shapes,
)
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation
from hf_prune.hub import push
from hf_prune.structures.tokenizer_rules import TokenizerRules
from hf_prune.training import HealConfig, heal
from tests import tiny
from tests.bilingual import CYRILLIC, KINDS, LATIN, LETTERS, MORE_LATIN, pair, tokenizer

TRIM = FisherConfig(structure="vocabulary")


def outputs(model, own, texts=LATIN[:4]):
    inputs = own(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    if model.config.is_encoder_decoder:
        inputs["labels"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**inputs).logits


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "kind", "auto", "changes"),
    [
        ("llama", "byte_fallback", None, {}),
        ("qwen3", "byte_level", None, {}),
        ("gpt2", "byte_level", None, {}),
        ("bert", "wordpiece", tf.AutoModelForMaskedLM, {}),
        ("bert", "wordpiece", tf.AutoModelForMaskedLM, {"tie_word_embeddings": False}),
        ("distilbert", "wordpiece", None, {}),
        ("roberta", "unigram", tf.AutoModelForMaskedLM, {}),
        ("roberta", "wordpiece", None, {"pad_token_id": 150}),  # positions count from it
        ("llama", "byte_fallback", tf.AutoModelForSequenceClassification, {}),  # it finds the last token by the padding
        (
            "bart",
            "byte_fallback",
            tf.AutoModelForSeq2SeqLM,
            {"decoder_start_token_id": 700, "forced_eos_token_id": 701},
        ),
        ("t5", "unigram", None, {}),
    ],
)
def test_kept_tokens_give_the_same_outputs_also_after_a_stock_load(family, kind, auto, changes, tmp_path):
    model, own = pair(family, kind, auto, **changes)
    before, vocabulary, size = outputs(model, own), own.get_vocab(), model.config.vocab_size
    tokens = list(map(own.tokenize, LATIN))
    apply_pruning(model, TRIM, LATIN, own)
    assert list(map(own.tokenize, LATIN)) == tokens
    assert len(own) == model.config.vocab_size < 0.85 * size
    if before.shape[-1] == size:
        before = before[..., [vocabulary[piece] for piece in own.convert_ids_to_tokens(range(len(own)))]]
    model.save_pretrained(tmp_path)
    loaded, saved = type(model).from_pretrained(tmp_path), type(own).from_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    for result in (outputs(model, own), outputs(loaded, saved)):
        torch.testing.assert_close(result, before)
    assert loaded.num_parameters() == model.num_parameters()
    report = pruning_report(loaded)
    assert (report.tokens_before, report.tokens_after) == (size, len(own))
    assert f"{size:,} tokens" in str(report)
    assert report.bytes_after < report.bytes_before


@functools.cache
def before_and_after(kind):
    model, own = pair("llama", kind)
    apply_pruning(model, FisherConfig(structure="vocabulary", sparsity=0.45), LATIN, own)
    return tokenizer(kind), own


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.sampled_from(" ".join(LATIN + CYRILLIC).split()) | st.text(LETTERS + " ") | st.text(), max_size=4))
def test_any_text_encodes_and_kept_tokens_stay_the_same(kind, words):
    (old, new), text = before_and_after(kind), " ".join(words)
    assert new.decode(new.encode(text)) == old.decode(old.encode(text))
    if set(old.tokenize(text)) <= new.get_vocab().keys():
        assert new.tokenize(text, add_special_tokens=True) == old.tokenize(text, add_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_unseen_tokens_of_the_same_language_are_preferred(kind):
    model, own = pair("llama", kind)

    def shares_kept(vocabulary):
        pieces = [{piece for text in texts for piece in old.tokenize(text)} - seen for texts in (MORE_LATIN, CYRILLIC)]
        return [sum(piece in vocabulary for piece in part) / len(part) for part in pieces]

    old = tokenizer(kind)
    seen = {piece for text in LATIN[:20] for piece in old.tokenize(text)}
    required = TokenizerRules(old).required()
    seen.update(old.convert_ids_to_tokens(sorted(required)))  # they stay in any case
    sparsity = 0.55 * (1 - len(required) / len(old))
    apply_pruning(model, FisherConfig(structure="vocabulary", sparsity=sparsity), LATIN[:20], own)
    latin, cyrillic = shares_kept(own.get_vocab())
    assert latin > 0.7 > 3 * cyrillic  # the tokenizers' own order treats both alike


def test_a_short_text_however_often_repeated_rules_out_little():
    model, own = pair("llama", "unigram")
    before = list(map(own.tokenize, MORE_LATIN))
    apply_pruning(model, TRIM, LATIN[:2] * 500, own)
    assert list(map(own.tokenize, MORE_LATIN)) == before
    assert "Give more text" in pruning_report(model).summary()


def test_the_padding_settings_of_a_tokenizer_file_follow():
    own = tokenizer("byte_fallback")
    rules = TokenizerRules(own)
    core = Tokenizer.from_str(rules.trimmed(sorted(rules.required())))
    assert core.padding["pad_id"] == core.token_to_id("<pad>") < own.pad_token_id


def test_generation_settings_and_the_chat_template_keep_their_tokens(tmp_path):
    model, own = pair("llama", "byte_fallback")
    role, *words = CYRILLIC[0].split()
    own.chat_template = f"{{% for m in messages %}}<s>{role} {{{{ m.content }}}}</s>{{% endfor %}}"
    own.padding_side = "left"
    first, second, third = (own.encode(word)[-1] for word in words[:3])
    settings = {"eos_token_id": [own.eos_token_id, first], "suppress_tokens": [second]}
    model.generation_config.update(**settings, bad_words_ids=[[first, third]], sequence_bias=[[[third], 0.5]])

    def described(config):
        ids = [*config.eos_token_id, *config.suppress_tokens, *config.bad_words_ids[0], *config.sequence_bias[0][0]]
        chat = own.apply_chat_template([{"role": "user", "content": LATIN[0]}])["input_ids"]
        return own.convert_ids_to_tokens([*ids, config.bos_token_id, *chat]), config.sequence_bias[0][1]

    before = described(model.generation_config)
    apply_pruning(model, TRIM, LATIN, own)
    assert described(tf.GenerationConfig.from_pretrained(save(tmp_path, model))) == before
    assert own.padding_side == "left"
    assert model.generate(**own(LATIN[:2], padding=True, return_tensors="pt"), max_new_tokens=3).max() < len(own)


def test_amounts_count_from_the_original_model():
    model, own = pair("qwen3", "unigram")
    size = model.config.vocab_size
    for sparsity in (0.25, 0.5):
        apply_pruning(model, FisherConfig(structure="vocabulary", sparsity=sparsity), LATIN, own)
        assert len(own) == size - round(sparsity * size)
    report = pruning_report(apply_pruning(model, FisherConfig(structure="vocabulary", size=0.45), LATIN, own))
    assert 0 <= 0.45 * report.bytes_before - report.bytes_after < 2 * 32 * 4  # less than a token's two rows
    assert "of the calibration text was in tokens that had to go" in report.summary()
    apply_pruning(model, FisherConfig(flops=0.45, group_size=4), LATIN)  # it finds the trimmed tokenizer
    assert 0.3 < pruning_report(model).flops_after / pruning_report(model).flops_before <= 0.45


def test_a_list_shares_one_size_and_restores_all_but_the_vocabulary():
    model, own = pair("llama", "unigram")
    config = FisherConfig(structure=["unit", "vocabulary"], size=0.65, group_size=4)
    report = pruning_report(apply_pruning(model, config, iter(LATIN), own))
    assert 0.6 < report.bytes_after / report.bytes_before <= 0.65
    assert {row.kind for row in report.layers if row.sparsity} == {"unit", "vocabulary"}
    before = outputs(model, own)
    torch.testing.assert_close(outputs(restore_shapes(model), own), before)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"sparsity": 0.99}, {}, "highest possible sparsity is 0.62"),
        ({"size": "1kB"}, {}, "lowest possible"),
        ({"structure": ["vocabulary", "unit"], "size": 0.05}, {}, "lowest possible"),
        ({}, {"calibration": None}, "needs text in the languages to keep"),
        ({}, {"calibration": ["  ", ""]}, "no text"),
        ({}, {"calibration": tiny.token_ids()}, "Expected text"),
        ({}, {"tokenizer": None}, "Pass the one that you will go on using"),
        ({}, {"tokenizer": tf.ByT5Tokenizer()}, "ByT5Tokenizer: only fast tokenizers"),
        ({}, {"tokenizer": tokenizer("byte_level")}, "the tokenizer has ids up to"),
    ],
)
def test_a_refusal_changes_neither_model_nor_tokenizer(settings, arguments, message):
    model, own = pair("llama", "byte_fallback")
    state, config, ids = tiny.snapshot(model), copy.deepcopy(model.config), own(CYRILLIC)["input_ids"]
    with pytest.raises(PruningError, match=message):
        trim = FisherConfig(**{"structure": "vocabulary", **settings})
        apply_pruning(model, trim, **{"calibration": LATIN, "tokenizer": own, **arguments})
    assert tiny.same_state(model, state)
    assert (model.config, own(CYRILLIC)["input_ids"]) == (config, ids)
    assert model.generation_config.eos_token_id == own.eos_token_id
    assert model.get_input_embeddings().padding_idx == own.pad_token_id


def test_models_whose_ids_cannot_move_are_refused_by_name():
    with pytest.raises(PruningError, match="WhisperForConditionalGeneration: it reads more than text"):
        apply_pruning(tiny.build("whisper"), TRIM, LATIN, tiny.tokenizer())
    model, own = pair("llama", "unigram")
    model.model.embed_tokens.register_forward_hook(lambda _, ids, output: output + (ids[0] % 7)[..., None])
    with pytest.raises(PruningError, match="LlamaForCausalLM: its outputs change"):
        apply_pruning(model, TRIM, LATIN, own)
    assert model.config.vocab_size == len(own) + 5


def test_configs_that_cannot_trim_say_so():
    for settings in ({"flops": 0.5}, {"layout": "masked"}, {"target_modules": ["lm_head"]}):
        with pytest.raises(PruningError, match=r"takes no|still in the tokenizer"):
            FisherConfig(structure="vocabulary", **settings)
    for method in (MagnitudeConfig, GateConfig):
        with pytest.raises(PruningError, match="cannot trim the vocabulary"):
            method(structure="vocabulary", sparsity=0.5)
    with pytest.raises(PruningError, match="not in calibrate"):
        calibrate(*pair("llama", "unigram")[:1], TRIM, LATIN)
    assert not FisherConfig(size=0.5).trims_vocabulary


def test_the_old_tokenizer_neither_stays_nor_travels(tmp_path, hub):
    model, own = pair("bert", "wordpiece")
    folder = save(tmp_path / "model", model, own)
    (tmp_path / "model" / "vocab.txt").write_text("\n".join(own.convert_ids_to_tokens(range(len(own)))))
    (tmp_path / "model" / "added_tokens.json").write_text(json.dumps({"[MASK]": own.mask_token_id}))
    model, own = tiny.load("bert", folder), tf.AutoTokenizer.from_pretrained(folder)
    apply_pruning(model, TRIM, LATIN, own)
    with pytest.raises(PruningError, match="Use the tokenizer that was trimmed with it"):
        push(model, "user/wrong", tokenizer=tokenizer("wordpiece"))
    with pytest.raises(PruningError, match="Use the tokenizer that was trimmed with it"):
        apply_pruning(model, FisherConfig(sparsity=0.5), LATIN, tokenizer("wordpiece"))
    with pytest.raises(PruningError, match="Load its own tokenizer again"):
        apply_pruning(tiny.load("bert", folder), FisherConfig(sparsity=0.5), LATIN, own)
    other, others = pair("bert", "wordpiece")
    apply_pruning(other, FisherConfig(structure="vocabulary", sparsity=0.7), CYRILLIC, others)
    with pytest.raises(PruningError, match="Use the tokenizer that was trimmed with it"):
        apply_pruning(model, FisherConfig(sparsity=0.5), LATIN, tf.AutoTokenizer.from_pretrained(save(tmp_path, other)))
    model.push_to_hub("user/method")
    push(model, "user/function")
    model.save_pretrained(folder)
    tiny.load("bert", folder).push_to_hub("user/loaded")
    saved = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    for files in (saved, *(hub.repos[f"user/{name}"].files for name in ("method", "function", "loaded"))):
        assert not {"vocab.txt", "added_tokens.json"} & files.keys()
        assert Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab() == own.get_vocab()
    assert f"keeps {len(own)} of" in hub.repos["user/method"].files["README.md"].decode()


@pytest.mark.parametrize("options", [["--heal", "samples=8", "length=32"], ["--low-memory", "work"]])
def test_the_shell_prunes_a_list(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, own = pair("llama", "byte_level", dtype=torch.bfloat16)
    (tmp_path / "latin.txt").write_text("\n".join(LATIN))
    command = ["prune", save("model", model, own), "--structure", "vocabulary,unit,head", "--size", "0.7"]
    assert not main([*command, "--group-size", "4", "--calibration", "latin.txt", "--output", "out", *options])
    loaded, saved = tiny.load("llama", "out"), tf.AutoTokenizer.from_pretrained("out")
    report = pruning_report(loaded)
    assert report.bytes_after <= 0.7 * report.bytes_before
    assert report.tokens_after == len(saved) < len(own)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert outputs(loaded, saved).isfinite().all()


def test_each_model_is_measured_through_its_own_tokenizer_or_not_at_all(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_text("\n".join(LATIN))
    (tmp_path / "cyrillic.txt").write_text("\n".join(CYRILLIC))
    prune = ["prune", save("model", *pair("llama", "unigram")), "--structure", "vocabulary", "--sparsity", "0.3"]
    for name in ("latin", "cyrillic"):
        assert not main([*prune, "--calibration", f"{name}.txt", "--output", name])
    for command in (
        [*prune, "--calibration", "latin.txt", "--output", "out"],
        ["eval", "latin", "--unpruned", "model"],
        ["eval", "latin", "--unpruned", "cyrillic"],  # as many tokens, but others
    ):
        assert main([*command, "--eval-text", "latin.txt"])
        assert "other token ids" in capsys.readouterr().err
    assert main([*prune, "--calibration", "latin.txt", "--output", "out", "--heal"])
    assert "nothing to heal" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "auto"), [("llama", None), ("bert", tf.AutoModelForMaskedLM)])
def test_a_word_that_is_split_further_does_not_shift_the_tokens_that_are_compared(family, auto):
    model, own = pair(family, "unigram", auto, num_hidden_layers=0)
    for name, tensor in model.state_dict().items():
        tensor.mul_("position" not in name)  # each guess then depends on its own token alone
    text = max(CYRILLIC[0].split(), key=len) + " " + " ".join(LATIN[:8])
    baseline, length = (
        Baseline(model, Evaluation(unlabelled=[text, text + " "], speed=False), own),
        len(own.encode(text)),
    )
    apply_pruning(model, FisherConfig(structure="vocabulary", sparsity=0.5), LATIN, own)
    assert len(own.encode(text)) > length
    assert baseline.compare(model).metrics[0].after > 0.9


def test_a_compact_model_is_trimmed_and_loads_again(tmp_path):
    model, own = pair("bert", "wordpiece", num_attention_heads=4)
    apply_pruning(model, FisherConfig(flops=0.6, group_size=4, calibration_samples=1), LATIN, own)
    before = outputs(model, own)
    loaded = tiny.load("bert", save(tmp_path, apply_pruning(model, TRIM, LATIN, own)))
    torch.testing.assert_close(outputs(loaded, own), before)
    assert 0.5 < pruning_report(loaded).flops_after / pruning_report(loaded).flops_before <= 0.6


def test_healing_refuses_a_teacher_with_other_ids():
    model, own = pair("bert", "wordpiece")
    teacher = copy.deepcopy(model)
    apply_pruning(model, FisherConfig(structure=["vocabulary", "unit"], sparsity=0.5), LATIN, own)
    with pytest.raises(PruningError, match="other token ids"):
        heal(model, teacher, LATIN, HealConfig(samples=8), own)


def test_an_embedder_from_python_and_from_the_shell(tmp_path, capsys):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    model, own = pair("bert", "unigram")
    first = modules.Transformer(save(tmp_path / "inner", model.bert, own))
    prompts = {"query": CYRILLIC[0] + " "}
    whole = SentenceTransformer(modules=[first, modules.Pooling(32)], device="cpu", prompts=prompts)
    whole.save(str(tmp_path / "whole"))
    (tmp_path / "whole" / "sentencepiece.bpe.model").write_bytes(b"stale")
    (tmp_path / "latin.txt").write_text("\n".join(LATIN))
    expected = whole.encode(LATIN, prompt_name="query")
    apply_pruning(whole, TRIM, LATIN).save(str(tmp_path / "python"))
    command = ["prune", str(tmp_path / "whole"), "--structure", "vocabulary", "--output", str(tmp_path / "shell")]
    assert main(command)
    assert "needs text in the languages to keep" in capsys.readouterr().err
    assert not main([*command, "--calibration", str(tmp_path / "latin.txt")])
    assert "tokens in the vocabulary" in capsys.readouterr().out
    assert not (tmp_path / "shell" / "sentencepiece.bpe.model").exists()
    for result in (whole, *(SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("python", "shell"))):
        assert len(result.tokenizer) < 0.85 * len(own)
        torch.testing.assert_close(result.encode(LATIN, prompt_name="query"), expected)
