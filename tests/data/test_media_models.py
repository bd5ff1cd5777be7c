"""Models that read images or audio, from a folder of files to a pruned model that loads again."""

import json

import pytest
import soundfile
import torch
import transformers

from hf_prune import FisherConfig, HealConfig, PruningError, Teacher, apply_pruning, calibrate, heal
from hf_prune.calibration.batches import Sampling, load_batches
from hf_prune.calibration.objective import add_decoder_inputs
from hf_prune.checkpoint.pretrained import load_model, load_processor
from hf_prune.cli.main import main
from hf_prune.data.encoding import encode_rows
from tests import tiny, tiny_media
from tests.tiny_media import RATE, picture, tone


def saved(family, folder):
    for part in tiny_media.build(family):
        part.save_pretrained(folder / "model")
    return ["prune", str(folder / "model"), "--output", str(folder / "out"), "--device", "cpu", "--flops", "0.7"]


def data_for(family, folder):
    return tiny_media.write_captioned(folder / "data", ".wav" if family in ("whisper", "wav2vec2") else ".png")


@pytest.mark.parametrize("family", [family for family in tiny_media.FAMILIES if family != "qwen2_vl"])
def test_from_a_folder_to_a_model_that_loads_with_its_processor(family, tmp_path):
    data = data_for(family, tmp_path)
    assert main([*saved(family, tmp_path), "--group-size", "4", "--calibration", str(data)]) == 0
    original, processor = tiny_media.build(family)
    model = tiny_media.FAMILIES[family][0].from_pretrained(tmp_path / "out")
    assert type(model) is type(original) and model.num_parameters() < original.num_parameters()
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "out")) is type(processor)
    batches = load_batches(model, Sampling(2, 64, None, 0), data, None)
    add_decoder_inputs(model, batches)
    assert batches[0].run(model)[0].isfinite().all()


@pytest.mark.parametrize(("family", "unused"), [("wav2vec2", "masked_spec_embed"), ("trocr", "encoder.pooler")])
def test_a_checkpoint_may_lack_what_no_prediction_reads(family, unused, tmp_path):
    model, _ = tiny_media.build(family)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if unused not in k})
    assert tiny.same_state(load_model(str(tmp_path)), load_model(str(tmp_path)).state_dict())


def test_an_image_processor_that_was_saved_apart_from_the_tokenizer_is_found(tmp_path):
    model, processor = tiny_media.build("trocr")
    for part in (model, processor.image_processor, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    [inputs] = encode_rows(load_model(str(tmp_path)), [(picture(), "42")], load_processor(str(tmp_path)), 64)
    assert inputs["pixel_values"].shape == (1, 3, 16, 16) and processor.decode(inputs["labels"][0]) == "42"


def test_a_model_whose_images_are_rows_of_patches(tmp_path):
    model, processor = tiny_media.build("qwen2_vl")
    rows = [{"image": picture(seed, (16 + 8 * (seed % 2), 16)), "caption": f"Number {seed}"} for seed in range(8)]
    towers = model.model.visual, model.model.language_model
    before = [tower.num_parameters() for tower in towers]
    apply_pruning(model, FisherConfig(sparsity=0.5, scope="layer", group_size=4), rows, processor)
    assert all(tower.num_parameters() < count for tower, count in zip(towers, before, strict=True))
    apply_pruning(model, FisherConfig(flops=0.7, group_size=4), rows, processor)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    [inputs] = encode_rows(model, rows[:1], processor, 64)
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_both_towers_are_scored_whatever_the_batch_size(family, tmp_path):
    model, processor = tiny_media.build(family)
    data = data_for(family, tmp_path)
    alone, together = (
        calibrate(model, FisherConfig(sparsity=0.2, calibration_batch_size=size), data, processor) for size in (1, 8)
    )
    assert {name.split(".")[0] for name in alone.sums} == {"text_model", "vision_model"}
    for name, sums in alone.sums.items():
        for key in (key for key in sums if "gradient" in key):
            assert sums[key].any()
            torch.testing.assert_close(sums[key], together[name][key], rtol=1e-3, atol=1e-7)


def test_a_model_with_two_towers_needs_captions_or_classes(tmp_path):
    model, processor = tiny_media.build("clip")
    classes = tiny_media.write_images(tmp_path / "classes", ["sea_lion/a.png", "cat/a.png"])
    batches = load_batches(model, Sampling(2, 64, None, 0), classes, processor)
    texts = {processor.decode(batch.inputs["input_ids"][0]) for batch in batches}
    assert texts == {"This is a photo of sea lion.", "This is a photo of cat."}
    with pytest.raises(PruningError, match=r"a\.png.*text tower.*caption"):
        load_batches(model, Sampling(2, 64, None, 0), classes / "cat", processor)


@pytest.mark.parametrize(("family", "medium"), [("vit", "images"), ("clip", "images"), ("whisper", "audio")])
def test_no_data_or_text_is_refused(family, medium, tmp_path, capsys):
    assert main(saved(family, tmp_path)) == 1
    assert f"This model reads {medium}, and the default data is text" in capsys.readouterr().err
    model, processor = tiny_media.build(family)
    for data in (None, "python"):
        with pytest.raises(PruningError, match=f"This model reads {medium}"):
            apply_pruning(model, FisherConfig(sparsity=0.2), data, processor)


@pytest.mark.parametrize("family", ["vit", "llava"])
def test_healing_takes_a_folder(family, tmp_path):
    (model, processor), data = tiny_media.build(family), data_for(family, tmp_path)
    teacher = Teacher(model, data, HealConfig(samples=8), processor)
    apply_pruning(model, FisherConfig(sparsity=0.5), data, processor)
    heal(model, teacher)
    assert sum(len(batch.indices) for batch in teacher.training) >= 4


def test_a_recipe_takes_a_folder_and_names_its_column_of_transcripts(tmp_path):
    saved("whisper", tmp_path)
    table = data_for("whisper", tmp_path) / "metadata.csv"
    table.write_text(table.read_text().replace("text", "said"))
    recipe = {
        "model": str(tmp_path / "model"),
        "pruning": {"method": "fisher", "flops": 0.7, "group_size": 4},
        "calibration": [{"data": str(table.parent), "column": "said"}],
        "heal": {"samples": 8},
    }
    (tmp_path / "speech.yaml").write_text(json.dumps(recipe))
    assert main(["run", str(tmp_path / "speech.yaml"), "--output", str(tmp_path / "out"), "--device", "cpu"]) == 0
    [config] = (tmp_path / "out").rglob("config.json")
    record = json.loads(config.read_text())["hf_prune"]
    assert record["calibration"][0]["samples"] == 8 and record["healing"]


def test_whisper_decodes_the_prompt_of_generate_and_then_the_transcript():
    model, processor = tiny_media.build("whisper")
    [inputs] = encode_rows(model, [({"array": tone(), "sampling_rate": RATE}, "Hello")], processor, 64)
    language, labels = int(model.detect_language(inputs["input_features"])), inputs["labels"][0].tolist()
    assert labels[:3] == [language, 262, 263]
    assert processor.decode(labels[3:]) == " Hello</s>"


def test_a_long_clip_is_never_cut_from_its_transcript(tmp_path):
    model, processor = tiny_media.build("whisper")
    soundfile.write(tmp_path / "long.wav", tone(seconds=2.5), RATE)
    batches = load_batches(model, Sampling(8, 64, 1, 0), tmp_path, processor)
    assert [batch.inputs["labels"][0, 1:3].tolist() for batch in batches] == [[262, 263]] * 3
    (tmp_path / "long.txt").write_text("All that is said in it.")
    with pytest.raises(PruningError, match=r"long\.wav.*2\.5 seconds.*hears 1 at once"):
        load_batches(model, Sampling(8, 64, None, 0), tmp_path, processor)


QUESTION, ANSWER = {"type": "text", "text": "What?"}, {"role": "assistant", "content": "A cat."}
CHATS = [
    {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}, QUESTION]}, ANSWER]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, QUESTION]},
            ANSWER,
        ]
    },
    {"images": ["a.png"], "messages": [{"role": "user", "content": [{"type": "image"}, QUESTION]}, ANSWER]},
    {"image": "a.png", "messages": [{"role": "user", "content": "What?"}, ANSWER]},
    {
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}],
    },
    {"file_name": "a.png", "question": "What?", "answer": "A cat."},
]


@pytest.mark.parametrize("row", CHATS)
def test_each_spelling_of_a_chat_gives_what_the_processor_gives(row, tmp_path):
    model, processor = tiny_media.build("llava")
    (tiny_media.write_images(tmp_path, ["a.png"]) / "chats.jsonl").write_text(json.dumps(row))
    expected = processor(text="[user] <image>What?|[assistant] A cat.|", images=picture(), return_tensors="pt")
    for data in (tmp_path, tmp_path / "chats.jsonl"):
        [batch] = load_batches(model, Sampling(4, 64, None, 0), data, processor)
        assert all(torch.equal(batch.inputs[key], expected[key]) for key in expected)
        assert torch.equal(batch.inputs["labels"] < 0, expected["input_ids"] == model.config.image_token_id)


def test_chats_may_have_several_images_or_none_and_are_cut_only_in_their_text():
    model, processor = tiny_media.build("llava")
    chat = [{"role": "user", "content": "Compare them, at some length."}]
    rows = [{"images": [picture(seed) for seed in range(count)], "messages": chat} for count in (1, 2, 2, 0)]
    batches = load_batches(model, Sampling(4, 12, None, 0), rows, processor)
    assert sorted(batch.tokens for batch in batches) == [12, 28, 44, 44]
    assert all(batch.only(batch.indices).run(model).logits.isfinite().all() for batch in batches)


def test_an_address_in_a_chat_is_not_fetched():
    model, processor = tiny_media.build("llava")
    chat = [{"role": "user", "content": [{"type": "image", "url": "none://pictures/a.png"}]}]
    with pytest.raises(PruningError, match=r"a\.png.*not fetched"):
        load_batches(model, Sampling(4, 64, None, 0), [chat], processor)
