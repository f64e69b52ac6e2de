"""Tiny transformers models: looking changes none, and their pooled rows are right or refused."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import eluder_torch as et

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

extract = et.neural.extract_features
# As many inputs as tokens, and as many tokens in an image, so that no shape tells them apart.
SIDE = 10
SEEDED = torch.Generator().manual_seed(0)
REAL = torch.arange(SIDE) < torch.tensor([10, 2, 3, 7, 4, 10, 2, 9, 5, 6])[:, None]
ALL, TARGET = torch.ones_like(REAL), REAL.roll(1, 0)
WORDS = torch.randint(3, 30, (SIDE, SIDE), generator=SEEDED)
IMAGES = torch.randn(SIDE, 3, 12, 12, generator=SEEDED)
SOUND = torch.randn(SIDE, 44, generator=SEEDED)

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 4}
VISION = {**SIZES, "image_size": 12, "patch_size": 4}
T5 = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BOTH = {"vocab_size": 32, "d_model": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for half in ("encoder", "decoder"):
    BOTH |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 8}
CONVOLUTIONS = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (8,)}
AUDIO = {**SIZES, **CONVOLUTIONS, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}

TEXTS = {"input_ids": WORDS * REAL, "attention_mask": REAL.long()}
PAIRS = {**TEXTS, "decoder_input_ids": WORDS * TARGET, "decoder_attention_mask": TARGET.long()}
LABELLED = {**TEXTS, "labels": WORDS.where(TARGET, -100)}
PICTURES = {"pixel_values": IMAGES}
WINDOWED = nn.functional.pad(REAL, (0, 2))


class Case(NamedTuple):
    kind: str
    config: dict
    batch: dict
    pooled: dict  # the real tokens of each layer that needs no settings
    refused: dict = {}  # noqa: RUF012  (and of each that needs its mask named)


def text(kind, config, *layers):
    return Case(kind, config, TEXTS, dict.fromkeys(("", *layers), REAL))


CASES = {
    "bert": text("BertModel", TEXT, "embeddings", "encoder.layer.1", "encoder.layer.0.output"),
    "bert tagger": text("BertForTokenClassification", TEXT, "bert", "classifier"),
    "roberta": text("RobertaModel", TEXT, "encoder.layer.1"),
    "distilbert": text("DistilBertModel", TEXT, "transformer.layer.1"),
    "albert": text("AlbertModel", {**TEXT, "embedding_size": 4}, "encoder"),
    "electra": text("ElectraModel", {**TEXT, "embedding_size": 4}, "encoder.layer.1"),
    "deberta": text("DebertaV2Model", TEXT, "encoder.layer.1"),
    "mpnet": text("MPNetModel", TEXT, "encoder.layer.1"),
    "modernbert": text(
        "ModernBertModel", {**TEXT, "cls_token_id": 1, "sep_token_id": 2}, "layers.1"
    ),
    "bigbird": text("BigBirdModel", {**TEXT, "sep_token_id": 2}, "encoder.layer.1"),
    "longformer": Case(
        "LongformerForSequenceClassification",
        {**TEXT, "attention_window": 4},
        TEXTS,
        {"longformer": REAL, "longformer.encoder.layer.1": WINDOWED},
    ),
    "xlnet": text(
        "XLNetModel", {"vocab_size": 32, "d_model": 8, "n_layer": 2, "n_head": 2}, "layer.1"
    ),
    "gpt2": text("GPT2LMHeadModel", TEXT, "transformer", "transformer.h.1", "lm_head"),
    "llama": text("LlamaForCausalLM", DECODER, "model", "model.layers.1", "model.layers.0.mlp"),
    "qwen": text("Qwen3Model", DECODER, "layers.1"),
    "opt": text("OPTModel", {**TEXT, "ffn_dim": 8, "word_embed_proj_dim": 8}, "decoder.layers.1"),
    "mamba": text("MambaModel", {**TEXT, "state_size": 2}, "layers.1"),
    "rwkv": text("RwkvModel", {**TEXT, "rescale_every": 1}, "blocks.1"),
    "t5 encoder": text("T5EncoderModel", T5, "encoder", "encoder.block.1"),
    "t5": Case(
        "T5Model", T5, PAIRS, {"encoder.block.1": REAL, "decoder.block.1": TARGET}, {"": TARGET}
    ),
    "t5 with labels": Case(
        "T5ForConditionalGeneration",
        T5,
        LABELLED,
        {"encoder": REAL},
        {"decoder": TARGET, "decoder.block.1": TARGET, "lm_head": TARGET},
    ),
    "bart": Case("BartModel", BOTH, PAIRS, {"encoder.layers.1": REAL, "decoder": TARGET}),
    "vit": Case("ViTModel", VISION, PICTURES, {"": ALL, "embeddings": ALL, "layernorm": ALL}),
    "dinov2": Case("Dinov2Model", VISION, PICTURES, {"": ALL, "layernorm": ALL}),
    "wav2vec2": Case("Wav2Vec2Model", AUDIO, {"input_values": SOUND}, {"encoder": ALL}),
    "padded hubert": Case(
        "HubertModel",
        AUDIO,
        {"input_values": SOUND, "attention_mask": torch.arange(44) < 4 + 4 * REAL.sum(1, True)},
        {},
        {"encoder": REAL},
    ),
    "whisper": Case(
        "WhisperModel",
        {**BOTH, "num_mel_bins": 3, "max_source_positions": SIDE, "decoder_start_token_id": 1},
        {"input_features": IMAGES.flatten(2)[..., :20], "decoder_input_ids": WORDS},
        {"encoder.layers.1": ALL},
        {"decoder.layers.1": ALL},
    ),
    "clip": Case(
        "CLIPModel",
        {"text_config": TEXT, "vision_config": VISION},
        TEXTS | PICTURES,
        {"text_model.encoder.layers.1": REAL, "vision_model.encoder.layers.1": ALL},
    ),
    "llava": Case(
        "LlavaForConditionalGeneration",
        {
            "text_config": {**DECODER, "model_type": "llama"},
            "vision_config": {**VISION, "patch_size": 12, "model_type": "clip_vision_model"},
            "image_token_index": 31,
        },
        {**TEXTS, **PICTURES, "input_ids": (WORDS * REAL).index_fill(1, torch.tensor(0), 31)},
        {"model.language_model.layers.1": REAL, "model.vision_tower": ALL[:, :2]},
        {"lm_head": REAL},
    ),
}


def built(name, **options):
    kind = getattr(transformers, CASES[name].kind)
    return kind(kind.config_class(**copy.deepcopy(CASES[name].config), **options))


def by_hand(model, layer, batch, real, tokens_first=False):
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2])):
        model(**batch)
    x = next(x for x in tree_leaves(seen[-1]) if torch.is_tensor(x) and x.ndim).detach().double()
    x = x.transpose(0, 1) if tokens_first else x
    return torch.stack([tokens[kept].mean(0) for tokens, kept in zip(x, real, strict=True)])


def outputs(model, batch):
    torch.manual_seed(1)
    return [x for x in tree_leaves(model(**batch)) if torch.is_tensor(x)]


@pytest.mark.parametrize("name", CASES)
def test_the_model_is_as_its_twin_and_its_rows_are_right_or_refused(name):
    case, model = CASES[name], built(name, output_hidden_states=True).train()
    twin, oracle = copy.deepcopy(model), copy.deepcopy(model).eval()
    for layer, real in (case.pooled | case.refused).items():
        options = {"reduce": "token_mean"}
        if layer in case.refused:
            with pytest.raises(ValueError, match=r"not certain which tokens.*Pass as mask"):
                extract(model, layer, case.batch, **options)
            options["mask"] = lambda batch, real=real: real
        expected = by_hand(oracle, layer, case.batch, real, (name, layer) == ("xlnet", "layer.1"))
        assert_close(extract(model, layer, case.batch, **options), expected, rtol=1e-4, atol=1e-6)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close(outputs(model, case.batch), outputs(twin, case.batch), rtol=0, atol=0)


def test_a_short_probe_leaves_bigbird_sparse():
    model = built("bigbird", block_size=2, num_random_blocks=1)
    twin, long = copy.deepcopy(model), {"input_ids": WORDS.view(2, 50)}
    extract(model, "", {"input_ids": WORDS[:, :8]})
    assert_close(outputs(model, long), outputs(twin, long), rtol=0, atol=0)


def test_a_kernel_that_reads_hidden_states_has_one_value():
    class Penultimate(nn.Module):
        def __init__(self):
            super().__init__()
            self.vit = built("vit").eval()

        def forward(self, x):
            states = self.vit(x.view(-1, 3, 12, 12), output_hidden_states=True).hidden_states
            return states[-2].mean(1)

    network, x = Penultimate(), IMAGES.flatten(1).double()
    rows = copy.deepcopy(network).double()(x)
    expected = torch.logdet(torch.eye(SIDE) + rows @ rows.T / 0.1)
    for _ in range(3):
        gain = et.information_gain(x, kernel=et.kernels.Transformed(network), noise=0.1)
        assert_close(gain, expected)


def test_a_mask_of_pairs_is_refused_until_the_tokens_are_named():
    model = built("bert").eval()
    batch = {**TEXTS, "attention_mask": REAL[:, None, None].expand(-1, 1, SIDE, -1)}
    with pytest.raises(ValueError, match=r"attention_mask, of shape \(10, 1, 10, 10\)"):
        extract(model, "encoder", batch, reduce="token_mean")
    found = extract(
        model, "encoder", batch, reduce="token_mean", mask=lambda b: b["attention_mask"][:, 0, 0]
    )
    assert_close(found, by_hand(model, "encoder", TEXTS, REAL), rtol=1e-4, atol=1e-6)


def test_padded_ids_without_their_mask_are_refused():
    with pytest.raises(ValueError, match="hold the padding token, but the model got no"):
        extract(built("bert"), "encoder", {"input_ids": WORDS * REAL}, reduce="token_mean")


@pytest.mark.parametrize("layer", ["model.layers.1", et.neural.Gradients()])
def test_packed_texts_are_refused(layer):
    texts = [{"input_ids": [3 + i % 20] * 4} for i in range(32)]
    loader = DataLoader(texts, 8, collate_fn=transformers.DataCollatorWithFlattening())
    with pytest.raises(ValueError, match=r"packs several texts.*DataCollatorWithPadding"):
        extract(built("llama"), layer, loader)
