"""Which tokens are pooled in users' own models, by a probe and by the monitor in training."""

import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import eluder_torch as et

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

extract = et.neural.extract_features
SEEDED = torch.Generator().manual_seed(0)
REAL = torch.arange(6) < torch.tensor([6, 2, 3, 1, 4, 5])[:, None]
IDS = torch.randint(1, 9, (6, 6), generator=SEEDED) * REAL
FRAMES = torch.randn(6, 6, 4, generator=SEEDED)


def masked_mean(x, real=REAL):
    return torch.stack([t[kept].mean(0) for t, kept in zip(x.double(), real, strict=True)]).detach()


class Own(lightning.LightningModule):
    """Runs its parts as `run` says, and learns nothing, so that its rows can be checked."""

    def __init__(self, run):
        super().__init__()
        self.embed, self.other = (nn.Embedding(9, 4, padding_idx=0) for _ in range(2))
        self.linear, self.run = nn.Linear(4, 4), run
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, batch):
        return self.run(self, batch)

    def training_step(self, batch, index):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def train(model, batches, *callbacks):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, **quiet}
    loader = DataLoader(batches, None, collate_fn=lambda batch: batch)
    lightning.Trainer(callbacks=list(callbacks), **options).fit(model, loader)


def in_training(model, layer, batch, **options):
    monitor = et.training.EluderMonitor(layer, epsilon=1, gain_only=True, **options)
    train(model, [batch], monitor)
    return monitor.latest[layer].features.double()


def by_probe(model, layer, batch, **options):
    return extract(model, layer, batch, reduce="token_mean", forward=lambda m, b: m(b), **options)


both_ways = pytest.mark.parametrize("rows", [by_probe, in_training])


@both_ways
@pytest.mark.parametrize("width", [6, 64])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, ids: m.linear(m.embed(ids)),
        lambda m, ids: m.linear(m.embed(ids).transpose(0, 1)),
        lambda m, ids: m.linear(m.embed(ids.T)),
    ],
)
def test_an_earlier_embedding_s_padding_is_skipped_in_either_layout(rows, run, width):
    model = Own(run)
    found = rows(model, "linear", nn.functional.pad(IDS, (0, width - 6)))
    assert_close(found, masked_mean(model.linear(model.embed(IDS))), rtol=0, atol=1e-6)


def test_each_of_two_passes_in_a_step_has_its_own_padding():
    model = Own(
        lambda m, ids: m.linear(m.embed(ids[:, :5])) + m.linear(m.embed(ids.flip(0)[:, :5]))
    )
    each = masked_mean(model.linear(model.embed(IDS[:, :5])), REAL[:, :5])
    assert_close(in_training(model, "linear", IDS), torch.cat([each, each.flip(0)]))


def two_texts(model, batch):
    first, second = model.embed(batch["ids"]), model.other(batch["ids"].flip(0))
    return model.linear(first) + second


def late_mask(model, batch):
    return model.block(model.linear(batch["x"]), src_key_padding_mask=~REAL)


def image_beside_text(model, batch):
    return model.embed(batch["ids"].flip(0)) + model.linear(batch["x"])


def plain(model, batch):
    return model.linear(batch["x"])


@both_ways
@pytest.mark.parametrize(
    ("run", "more", "cause"),
    [
        (two_texts, {"ids": IDS}, "masks and padding ids disagree"),
        (late_mask, {"x": FRAMES}, "only after that layer"),
        (image_beside_text, {"ids": IDS, "x": FRAMES}, "several inputs"),
        (plain, {"x": FRAMES, "frame_mask": ~REAL}, "how to read frame_mask"),
        (plain, {"x": FRAMES, "attention_mask": REAL.log()}, "of 0 and 1"),
        (plain, {"x": FRAMES, "attention_mask": ~REAL}, "a real token in each row"),
        (plain, {"x": FRAMES, "attention_mask": REAL[:, :5]}, r"\(6, 6, 4\) for a mask \(6, 5\)"),
    ],
)
def test_a_doubtful_mask_is_refused_and_a_named_one_is_followed(rows, run, more, cause):
    model, batch = Own(run), {**more, "kept": REAL}
    with pytest.raises(ValueError, match=f"not certain which tokens.*{cause}.*Pass as mask"):
        rows(model, "linear", batch)
    x = model.linear(model.embed(IDS) if run is two_texts else FRAMES)
    assert_close(rows(model, "linear", batch, mask="kept"), masked_mean(x))
    assert_close(rows(model, "linear", batch, mask=False), x.detach().double().mean(1))


def test_selection_and_measurement_take_the_mask():
    batch, rows = {"x": FRAMES, "frame_mask": REAL}, masked_mean(FRAMES)
    options = {"reduce": "token_mean", "mask": "frame_mask", "forward": lambda m, b: b["x"]}
    found = et.neural.measure_features(nn.Identity(), "", batch, epsilon=1, **options)
    assert_close(found.features, rows)
    picks = et.neural.select_batch(nn.Identity(), "", batch, 4, noise=0.1, **options)
    assert torch.equal(picks, et.neural.select_batch(nn.Identity(), "", rows, 4, noise=0.1))


def test_a_convolution_over_tokens_skips_padding():
    model = Own(lambda m, ids: m.convolution(m.embed(ids).mT))
    model.convolution = nn.Conv1d(4, 3, 1)
    found = extract(model, "convolution", IDS, reduce="spatial_mean")
    assert_close(found, masked_mean(model(IDS).mT))


def test_a_bad_mask_is_refused():
    for mask, message in [
        (REAL, "Put a tensor of masks in the batch"),
        (True, "mask is True"),
        ("knet", r"one of its keys \['kept', 'x'\]"),
        (lambda batch: batch["x"][..., 0], "that gives booleans"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            by_probe(Own(plain), "linear", {"x": FRAMES, "kept": REAL}, mask=mask)


def test_tokens_that_a_layer_takes_as_rows_are_refused_in_training():
    model = Own(lambda m, batch: m.linear(batch["x"].flatten(0, 1)))
    with pytest.raises(ValueError, match="a row for each token"):
        in_training(model, "linear", {"x": FRAMES, "attention_mask": REAL})


def test_a_step_under_vmap_is_told_to_pass_a_probe():
    model = Own(lambda m, x: torch.vmap(m.linear)(x))
    with pytest.raises(ValueError, match=r"under torch\.vmap.*Pass a probe"):
        in_training(model, "linear", FRAMES)


def test_a_step_that_takes_features_adds_no_rows_to_the_monitor():
    def run(model, x):
        extract(model.linear, "", 9 * x)
        return model.linear(x)

    model, x = Own(run), FRAMES[0]
    assert_close(in_training(model, "linear", x), model.linear(x).detach().double())


@pytest.mark.parametrize("probe", [True, False])
def test_a_run_that_trains_on_bert_s_hidden_states_is_unchanged(probe):
    transformers = pytest.importorskip("transformers")
    batch = {"input_ids": IDS, "attention_mask": REAL.long()}

    class Distilled(Own):
        def forward(self, **batch):
            return self.bert(**batch).hidden_states

        def training_step(self, batch, index):
            states = self(**batch)
            losses.append((len(states), (loss := states[-2][..., 0].square().mean()).item()))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"reduce": "token_mean", "epsilon": 1, "gain_only": True, "every_n_steps": 1}
    monitor = et.training.EluderMonitor("bert.encoder", batch if probe else None, **options)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=2, output_hidden_states=True, **sizes)
    losses = []
    for callbacks in ([], [monitor]):
        torch.manual_seed(0)
        model = Distilled(None)
        model.bert = transformers.BertModel(config)
        train(model, [batch] * 3, *callbacks)
    assert losses[:3] == losses[3:]
    assert {count for count, _ in losses} == {3}
    assert monitor.history[-1]["step"] == 3


def test_channels_that_are_as_many_as_the_tokens_are_not_taken_for_them():
    model = Own(lambda m, ids: m.convolution(m.embed(ids).mT))
    model.convolution = nn.Conv1d(4, 6, 1)
    with pytest.raises(ValueError, match="6 may count channels or tokens"):
        in_training(model, "convolution", IDS[:5])
    found = in_training(model, "convolution", IDS[:5], reduce="spatial_mean")
    assert_close(found, masked_mean(model(IDS).mT)[:5])
    assert_close(in_training(model, "embed", IDS[:5]), masked_mean(model.embed(IDS))[:5])


@pytest.mark.parametrize(
    "step", [lambda m, ids: m(ids.T), lambda m, ids: m.linear(m.embed(ids.T.contiguous()))]
)
def test_a_square_batch_that_the_step_itself_transposes_is_refused(step):
    class Transposing(Own):
        def training_step(self, batch, index):
            return step(self, batch).sum()

    model = Transposing(lambda m, ids: m.linear(m.embed(ids)))
    with pytest.raises(ValueError, match="as many tokens as inputs"):
        in_training(model, "linear", IDS)
    with pytest.raises(ValueError, match="as many tokens as inputs"):
        extract(model, "linear", IDS, reduce="token_mean", forward=step)
