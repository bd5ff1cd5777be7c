"""Tiny models that read images or audio, with their processors, and folders of files for them."""

import numpy as np
import PIL.Image
import soundfile
import torch
import transformers as tf

from tests import tiny

RATE = 16_000
_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_VISION = {**_TOWER, "image_size": 16, "patch_size": 4}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_TOWER, **_IDS, "vocab_size": tiny.VOCABULARY + 4, "max_position_embeddings": 128}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "initializer_range": 0.1}
_IMAGE_ID = tiny.VOCABULARY
_CHAT = (
    "{% for m in messages %}[{{ m.role }}] {% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}|{% endfor %}"
)


def _tokenizer(**special):
    tokenizer = tiny.tokenizer()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, pad_token="<pad>", eos_token="</s>", extra_special_tokens=special
    )


def _images():
    return tf.ViTImageProcessorPil(size={"height": 16, "width": 16})


def _vit():
    return tiny.build("vit", id2label={0: "cat", 1: "dog"}), _images()


def _clip():
    model = tf.CLIPModel(tf.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=16))
    return model, tf.CLIPProcessor(_images(), _tokenizer())


def _siglip():
    model = tf.SiglipModel(tf.SiglipConfig(text_config={**_TEXT, "max_position_embeddings": 32}, vision_config=_VISION))
    return model, tf.SiglipProcessor(_images(), _tokenizer())


def _llava():
    vision, text = tf.CLIPVisionConfig(**_VISION), tf.LlamaConfig(**_DECODER)
    config = tf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=_IMAGE_ID)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = tf.LlavaProcessor(_images(), _tokenizer(image_token="<image>"), chat_template=_CHAT, **options)
    return tf.LlavaForConditionalGeneration(config), processor


class Qwen2VLImagesProcessor(tf.Qwen2VLProcessor):
    """Without its processor of videos, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.image_token_id = "<image>", _IMAGE_ID
        tf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def _qwen2_vl():
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4, "mlp_ratio": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10_000.0}
    ids = {"image_token_id": _IMAGE_ID, "video_token_id": _IMAGE_ID + 1, "vision_start_token_id": 1}
    config = tf.Qwen2VLConfig(text_config={**_DECODER, "rope_parameters": rope}, vision_config=vision, **ids)
    images = tf.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    tokenizer = _tokenizer(image_token="<image>", video_token="<video>")
    return tf.Qwen2VLForConditionalGeneration(config), Qwen2VLImagesProcessor(images, tokenizer, _CHAT)


def _trocr():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}
    decoder = tf.TrOCRConfig(vocab_size=tiny.VOCABULARY, decoder_start_token_id=2, init_std=0.1, **sizes)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tf.ViTConfig(**_VISION), decoder)
    return tf.VisionEncoderDecoderModel(config), tf.TrOCRProcessor(_images(), _tokenizer())


def _wav2vec2():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = tf.Wav2Vec2Config(**_TOWER, **convolutions, **positions, vocab_size=tiny.VOCABULARY)
    return tf.Wav2Vec2ForCTC(config), tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), _tokenizer())


def _whisper():
    """It hears one second, and knows two languages."""
    model = tiny.build("whisper", max_source_positions=50, max_target_positions=32, vocab_size=tiny.VOCABULARY + 4)
    model.generation_config = tf.GenerationConfig(
        **_IDS,
        decoder_start_token_id=3,
        max_length=32,
        is_multilingual=True,
        lang_to_id={"<|en|>": 260, "<|de|>": 261},
        task_to_id={"transcribe": 262},
        no_timestamps_token_id=263,
    )
    return model, tf.WhisperProcessor(tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), _tokenizer())


FAMILIES = {
    "vit": (tf.AutoModelForImageClassification, _vit),
    "clip": (tf.AutoModelForZeroShotImageClassification, _clip),
    "siglip": (tf.AutoModelForZeroShotImageClassification, _siglip),
    "llava": (tf.AutoModelForImageTextToText, _llava),
    "qwen2_vl": (tf.AutoModelForImageTextToText, _qwen2_vl),
    "trocr": (tf.AutoModelForImageTextToText, _trocr),
    "wav2vec2": (tf.AutoModelForCTC, _wav2vec2),
    "whisper": (tf.AutoModelForSpeechSeq2Seq, _whisper),
}


def build(family):
    """A model and its processor."""
    torch.manual_seed(0)
    model, processor = FAMILIES[family][1]()
    return model.eval(), processor


def picture(seed=0, size=(24, 16)):
    """Smooth, so that a lossy format changes it little."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    return PIL.Image.fromarray(corners).resize(size, PIL.Image.Resampling.BILINEAR)


def tone(pitch=440, seconds=0.5, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)


def write_images(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / name)
    return folder


def write_captioned(folder, ending, count=8):
    """Files of images or audio, and a metadata.csv with a text for each."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number}{ending}" for number in range(count)]
    if ending == ".wav":
        for number, name in enumerate(names):
            soundfile.write(folder / name, tone(200 + 100 * number), RATE)
    else:
        write_images(folder, names)
    rows = [f"{name},Number {number} of {count}\n" for number, name in enumerate(names)]
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(rows))
    return folder
