"""Batches as real loaders make them: text, padding, labels and crops."""

import dataclasses
import math
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import eluder_torch as et

extract = et.neural.extract_features
IDS = torch.randint(1, 9, (8, 5))
LENGTHS = [5, 2, 3, 1, 4, 5, 2, 3]
MASK = (torch.arange(5) < torch.tensor(LENGTHS)[:, None]).long()
TEXTS = ["x" * length for length in range(1, 9)]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.head(self.embed(input_ids)[:, 0])
        return (
            (logits,) if labels is None else (nn.functional.cross_entropy(logits, labels), logits)
        )


class Encoding(UserDict):
    @property
    def input_ids(self):
        return self["input_ids"]


@dataclasses.dataclass(frozen=True)
class Fields:
    input_ids: torch.Tensor


def loader_of(*batches):
    return DataLoader(batches, None, collate_fn=lambda batch: batch)


@pytest.mark.parametrize("sides", [(0, 0), (0, 6), (6, 0)])
@pytest.mark.parametrize(
    ("reduce", "pick"),
    [
        ("token_mean", lambda x: x.mean(0)),
        ("first_token", lambda x: x[0]),
        ("last_token", lambda x: x[-1]),
    ],
)
def test_padding_changes_no_feature(sides, reduce, pick):
    model = Text()
    model.embed.weight.data[0] = math.nan
    rows = [pick(model.embed(ids[:n]).double()) for ids, n in zip(IDS, LENGTHS, strict=True)]
    ids, mask = (nn.functional.pad(t, sides) for t in (IDS * MASK, MASK))
    for inputs, forward in [
        ({"input_ids": ids, "attention_mask": mask}, None),
        ({"input_ids": ids, "attention_mask": mask}, lambda m, batch: m.embed(batch["input_ids"])),
        ((ids, mask.bool()), lambda m, batch: m(*batch)),
        ((ids, mask.float()), lambda m, batch: m(batch[0], attention_mask=batch[1])),
    ]:
        found = extract(model, "embed", inputs, reduce=reduce, forward=forward)
        assert_close(found, torch.stack(rows).detach())


def test_an_encoder_and_a_decoder_each_follow_their_own_mask():
    model = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True)
    source, target = torch.randn(2, 8, 5, 4)
    batch = {"src": source, "tgt": target}
    batch |= {"src_key_padding_mask": MASK == 0, "memory_key_padding_mask": MASK == 0}
    memories = [model.encoder(x[:n]) for x, n in zip(source, LENGTHS, strict=True)]
    with pytest.raises(ValueError, match="not certain which tokens of layer 'decoder'"):
        extract(model, "decoder", batch, reduce="token_mean")
    batch["tgt_key_padding_mask"] = MASK.flip(0) == 0
    outputs = [
        model.decoder(x[:n], m) for x, n, m in zip(target, LENGTHS[::-1], memories, strict=True)
    ]
    for layer, tokens in (("encoder", memories), ("decoder", outputs)):
        expected = torch.stack([x.mean(0) for x in tokens]).detach()
        assert_close(extract(model, layer, batch, reduce="token_mean").float(), expected)


@pytest.mark.parametrize("size", [4, 1])
def test_splitting_keeps_the_columns_in_step(size):
    batch = {"ids": IDS, "text": TEXTS, "pairs": [(i, i) for i in range(8)], "scale": 2}
    batch |= {"square": torch.eye(8).tolist(), "array": IDS.numpy()}
    seen = []
    extract(
        nn.Identity(), "", batch, batch_size=size, forward=lambda _, b: seen.append(b) or b["ids"]
    )
    assert len(seen) == 8 // size
    for start, part in zip(range(0, 8, size), seen, strict=True):
        assert part["scale"] == 2
        for key in ("text", "pairs", "square"):
            assert part[key] == batch[key][start : start + size]
        assert part["array"].tolist() == part["ids"].tolist() == IDS[start : start + size].tolist()


def test_strings_reach_the_forward_that_tokenises():
    def forward(model, texts):
        return model(torch.tensor([[float(len(text))] for text in texts]))

    model, lengths = nn.Linear(1, 1, bias=False), torch.arange(1.0, 9)[:, None].double()
    shard = DataLoader(TEXTS, 2, sampler=DistributedSampler(TEXTS, 3, 2, shuffle=False))
    for inputs, rows in ((TEXTS, lengths), (DataLoader(TEXTS, 3), lengths), (shard, lengths[2::3])):
        assert_close(extract(model, et.neural.Gradients(), inputs, forward=forward), rows)
        found = extract(model, "", inputs, forward=forward)
        assert_close(found.float(), model(rows.float()).detach())
    with pytest.raises(TypeError, match=r"forward=.*tokenize"):
        extract(model, "", TEXTS)


@pytest.mark.parametrize("layer", ["head", et.neural.Gradients(None, layer="head")])
@pytest.mark.parametrize("kind", [Encoding, Fields])
def test_a_batch_keeps_its_class(layer, kind):
    model, batches = Text(), loader_of(*(kind(input_ids=ids) for ids in IDS.split(3)))
    found = extract(model, layer, batches, forward=lambda m, batch: m(batch.input_ids))
    assert_close(found, extract(model, layer, IDS), rtol=0, atol=1e-6)


def test_labels_change_no_feature():
    model = Text()
    first = model.embed(IDS)[:, 0].detach()
    logits = model.head(first).detach()
    top = nn.functional.one_hot(logits.argmax(1), 3)
    gradients = torch.cat([(top[:, :, None] * first[:, None]).flatten(1), top], 1)
    for labels in ({}, {"labels": torch.arange(8) % 3}, {"label": torch.arange(8)}):
        batch = {**labels, "input_ids": IDS}
        head = et.neural.Gradients(layer="head", output="max")
        assert_close(extract(model, head, batch).float(), gradients)
        assert_close(extract(model, "", batch).float(), logits)


def test_an_output_squeezed_to_a_scalar_is_no_loss():
    x = torch.randn(4, 2)
    model = nn.Linear(2, 1, bias=False)
    found = extract(model, et.neural.Gradients(), x, forward=lambda m, x: (m(x).squeeze(), x))
    assert_close(found.float(), x)


def test_several_views_of_an_input_are_refused_until_one_is_picked():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    crops = [torch.randn(5, 3, side, side) for side in (32, 32, 16, 16, 16, 16)]

    def by_size(model, crops):
        return [model(torch.cat(c)) for c in (crops[:2], crops[2:])]

    with pytest.raises(ValueError, match=r"\(20, 2\) for 5 inputs.*runs one view"):
        extract(model, "2", loader_of(crops), forward=by_size)
    found = extract(model, "2", loader_of(crops), forward=lambda m, crops: m(crops[2]))
    assert_close(found.float(), model(crops[2]).detach())


def test_a_mistyped_name_in_a_large_model_gets_the_nearest_few():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 12)
    with pytest.raises(ValueError, match=r"Did you mean 'layers\.11\.norm2'") as raised:
        extract(model, "layer.11.norm2", torch.ones(1, 2, 4))
    assert len(str(raised.value)) < 300


def test_a_hugging_face_model_with_its_own_batches():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    alone = [model.bert(ids[None, :n])[0][0] for ids, n in zip(IDS, LENGTHS, strict=True)]
    batch = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": MASK})
    found = extract(
        model,
        "bert.encoder.layer.1",
        batch,
        reduce="token_mean",
        batch_size=3,
        forward=lambda model, batch: model(batch.input_ids, batch.attention_mask),
    )
    assert_close(found.float(), torch.stack([x.mean(0) for x in alone]).detach())
    head = et.neural.Gradients(layer="classifier", output="max")
    labelled = {**batch, "labels": torch.arange(8) % 2}
    assert_close(extract(model, head, labelled), extract(model, head, batch))


class Sequences(nn.Module):
    """Makes its own mask, and runs torch's layers in their default layout, with time first."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 4, padding_idx=0), nn.GRU(4, 4)
        self.attention, self.norm = nn.MultiheadAttention(4, 2), nn.LayerNorm(4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8)

    def forward(self, ids):
        x, padded = self.embed(ids).transpose(0, 1), ids == 0
        self.gru(nn.utils.rnn.pack_padded_sequence(x, (~padded).sum(1), enforce_sorted=False))
        x = self.norm(self.attention(x, x, x, key_padding_mask=padded)[0])
        return self.block(x, src_key_padding_mask=padded)


@pytest.mark.parametrize("layer", ["embed", "gru", "attention", "norm", "block.linear2"])
def test_padding_is_skipped_in_any_layout(layer):
    model, outputs = Sequences().double().eval(), []
    with model.get_submodule(layer).register_forward_hook(lambda *call: outputs.append(call[2])):
        for ids, length in zip(IDS, LENGTHS, strict=True):
            model(ids[None, :length])
    tokens = [each[0].data if isinstance(each, tuple) else each.data for each in outputs]
    expected = torch.stack([each.reshape(-1, 4).mean(0) for each in tokens])
    padded = DataLoader(IDS * MASK, batch_sampler=[[0, 1, 2], [3, 4, 5, 6, 7]])  # 5 by 5 at last
    assert_close(extract(model, layer, padded, reduce="token_mean"), expected)


def test_a_mask_is_seen_on_its_way_into_a_bare_encoder_layer():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double().eval()
    model, x = nn.ModuleList([block, nn.Tanh()]), torch.randn(8, 5, 4).double()

    def run(model, x):
        return model[1](model[0](x, src_key_padding_mask=MASK == 0))

    expected = [block(each[:n]).tanh().mean(0) for each, n in zip(x, LENGTHS, strict=True)]
    assert_close(extract(model, "1", x, forward=run, reduce="token_mean"), torch.stack(expected))


def test_columns_may_differ_in_size():
    bag, columns = nn.EmbeddingBag(9, 4), (torch.arange(8), IDS.flatten(), torch.arange(8) * 5)
    found = extract(bag, "", DataLoader([columns], None), forward=lambda m, b: m(*b[1:]))
    assert_close(found.float(), bag.weight[IDS].mean(1))
    pool, small = nn.MaxPool2d(2), torch.rand(3, 1, 4, 4)
    pairs = DataLoader([(small, torch.rand(3, 1, 8, 8))], None)
    found = extract(nn.Sequential(pool, pool), "0", pairs)
    assert_close(found.float(), small.amax((2, 3)))


def test_an_array_of_strings_is_a_list_of_them():
    def lengths(model, texts):
        return torch.tensor([len(text) for text in texts])

    found = extract(nn.Identity(), "", np.array(TEXTS), forward=lengths, batch_size=3)
    assert found.flatten().tolist() == list(range(1, 9))
