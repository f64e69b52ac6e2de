"""Fine-tune a pretrained text encoder, well and until it collapses: python -m train.finetune

It needs the transformers package. The two runs are the same for their first half, after which the
second takes far too large a learning rate.
"""

import csv
import importlib
import importlib.util
import random
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

import eluder_torch as et
from train import recipe

PACKAGES = ("matplotlib", "scipy", "sklearn", "torch")
SENTENCES_A_PACKAGE = 1500
SUMMARY_LINE = re.compile(r':\n\s*r?"""\s*([A-Z][^\n"]{15,70}\.)(?:\n|""")')
COLOURS = {"healthy": "#0072B2", "collapsing": "#D55E00"}

Examples = list[tuple[str, int]]


@dataclass(frozen=True)
class Config(recipe.BaseConfig):
    """Set the monitor's bracket beside RankMe and held-out accuracy.

    Args:
        model: An encoder's name on the Hugging Face hub, or its folder.
        layer: The layer to watch. The pretrained model is "encoder".
        data: A UTF-8 CSV file with the columns text and label. null takes the first lines of the
            docstrings of four installed packages, each labelled with its package.
        held_out: How many texts to keep out of training.
        max_tokens: Longer texts are cut.
        batch_size: Texts in a step.
        steps: Optimiser steps in each run.
        every_n_steps: Steps between measurements, each of which is on those steps' rows.
        learning_rate: Adam's, in the healthy run.
        collapse_rate: Adam's, in the second half of the collapsing run.
    """

    model: str
    layer: str
    data: str | None
    held_out: int
    max_tokens: int
    batch_size: int
    steps: int
    every_n_steps: int
    learning_rate: float
    collapse_rate: float


def docstring_sentences(rng: random.Random) -> list[tuple[str, str]]:
    labels: dict[str, str] = {}
    for package in PACKAGES:
        folder = Path(str(importlib.import_module(package).__file__)).parent
        files = (f for f in folder.rglob("*.py") if "tests" not in f.relative_to(folder).parts)
        found = {line for f in files for line in SUMMARY_LINE.findall(f.read_text("utf-8"))}
        new = sorted(found - labels.keys())
        labels |= dict.fromkeys(rng.sample(new, min(len(new), SENTENCES_A_PACKAGE)), package)
    return list(labels.items())


def read_csv(path: str) -> list[tuple[str, str]]:
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            rows = [(row.get("text"), row.get("label")) for row in csv.DictReader(file)]
    except (OSError, UnicodeError, csv.Error) as error:
        sys.exit(f"data is {path}, which cannot be read as a UTF-8 CSV file: {error}")
    for number, (text, label) in enumerate(rows, 1):
        if not (text and label):
            sys.exit(f"Row {number} of {path} needs a value in each of the columns text and label.")
    return [(str(text), str(label)) for text, label in rows]


def split(config: Config) -> tuple[Examples, Examples, int]:
    """Examples for training, held-out ones, and the number of classes."""
    rng = random.Random(config.seed)
    pairs = docstring_sentences(rng) if config.data is None else read_csv(config.data)
    if not 0 < config.held_out <= len(pairs) - config.batch_size:
        sys.exit(
            f"held_out is {config.held_out} and batch_size is {config.batch_size}, with "
            f"{len(pairs)} texts. Hold out at least one, and leave a batch for training."
        )
    rng.shuffle(pairs)
    classes = {label: index for index, label in enumerate(sorted({label for _, label in pairs}))}
    examples = [(text, classes[label]) for text, label in pairs]
    return examples[config.held_out :], examples[: config.held_out], len(classes)


class TextClassifier(lightning.LightningModule):
    """A linear head on the mean of the tokens. It takes strings, and tokenises them itself."""

    def __init__(self, config: Config, classes: int, later_rate: float) -> None:
        super().__init__()
        if importlib.util.find_spec("transformers") is None:
            sys.exit("This recipe loads its model with transformers: pip install transformers")
        transformers = importlib.import_module("transformers")
        self.config, self.later_rate = config, later_rate
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
            self.encoder = transformers.AutoModel.from_pretrained(config.model).train()
        except (OSError, ValueError) as error:
            sys.exit(f"model is {config.model}, which did not load: {error}")
        self.encoder.get_input_embeddings().requires_grad_(False)  # half of MiniLM's weights
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, texts: Sequence[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": self.config.max_tokens}
        tokens = self.tokenizer(list(texts), return_tensors="pt", **options).to(self.device)
        real = tokens.attention_mask[..., None]
        logits: Tensor = self.head((self.encoder(**tokens)[0] * real).sum(1) / real.sum(1))
        return logits

    def training_step(self, batch: tuple[Sequence[str], Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 1.0)
        rates, half = (self.config.learning_rate, self.later_rate), self.config.steps // 2
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[step >= half])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def rankme(rows: Tensor) -> float:
    """The exponential of the entropy of the singular values (Garrido and others, 2023)."""
    values = torch.linalg.svdvals(rows)
    return float(torch.special.entr(values / values.sum()).sum().exp())


class Rivals(lightning.Callback):
    """Adds RankMe and the accuracy to each of the monitor's records."""

    def __init__(self, monitor: et.training.EluderMonitor, layer: str, held_out: Examples) -> None:
        self.monitor, self.layer = monitor, layer
        self.texts, self.labels = (list(column) for column in zip(*held_out, strict=True))

    def on_train_batch_end(self, trainer: Any, model: Any, *args: Any) -> None:
        self.on_train_end(trainer, model)

    def on_train_end(self, trainer: Any, model: Any) -> None:
        if not self.monitor.history or "accuracy" in (record := self.monitor.history[-1]):
            return
        logits: list[Tensor] = []
        features = et.neural.extract_features(
            model,
            self.layer,
            self.texts,
            reduce="token_mean",
            normalize="rows",
            forward=lambda model, texts: logits.append(model(texts)),
        )
        right = torch.cat(logits).argmax(1) == torch.tensor(self.labels)
        record["accuracy"] = float(right.double().mean())
        record["rankme"] = rankme(self.monitor.latest[record["name"]].features)
        record["held_out_rankme"] = rankme(features)


def batches(examples: Examples, size: int) -> DataLoader[Any]:
    return DataLoader(examples, size, shuffle=True, drop_last=True)  # type: ignore[arg-type]


def draw(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    bracket, rank, accuracy = figure.subplots(1, 3)
    for name, colour in reversed(COLOURS.items()):
        records = [record for record in history if record["name"] == name]
        column = {key: [record[key] for record in records] for key in records[0]}
        steps = column["step"]
        bracket.plot(steps, column["lower"], ".-", color=colour)
        bracket.fill_between(steps, column["lower"], column["upper"], color=colour, alpha=0.2, lw=0)
        rank.plot(steps, column["rankme"], ".-", color=colour)
        rank.plot(steps, column["held_out_rankme"], ".--", color=colour)
        accuracy.plot(steps, column["accuracy"], ".-", color=colour, label=name)
    bracket.set(title=f"Eluder dimension, ε = {history[0]['epsilon']:g}")
    rank.set(title="RankMe")
    sources = ["training rows", "held-out rows"]
    rank.legend(rank.lines[-2:], sources, frameon=False, loc="lower left")
    accuracy.set(title="Held-out accuracy", ylim=(0, 1))
    accuracy.legend(frameon=False, reverse=True)
    for axes in (bracket, rank):
        axes.set(yscale="log", ylim=(0.8, 2 * max(max(r["upper"], r["rankme"]) for r in history)))
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def run(config: Config) -> dict[str, Any]:
    training, held_out, classes = split(config)
    results: dict[str, Any] = {"history": []}
    for name, rate in (("healthy", config.learning_rate), ("collapsing", config.collapse_rate)):
        print(f"The {name} run: {config.steps} steps on {len(training):,} texts", flush=True)
        torch.manual_seed(config.seed)
        model = TextClassifier(config, classes, rate)
        monitor = et.training.EluderMonitor(
            config.layer,
            normalize="rows",  # as RankMe does, it then ignores the features' scale
            every_n_steps=config.every_n_steps,
            max_rows=config.every_n_steps * config.batch_size,
            name=name,
        )
        callbacks = [monitor, Rivals(monitor, config.layer, held_out)]
        recipe.fit(model, batches(training, config.batch_size), config.steps, config.out, callbacks)
        results["history"] += monitor.history
        for key in (
            "lower",
            "upper",
            "effective_dimension",
            "rankme",
            "held_out_rankme",
            "accuracy",
        ):
            results[f"{name}_{key}"] = monitor.history[-1][key]
    if config.out is not None:
        draw(results["history"], Path(config.out, "monitor.png"))
    return results


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    config = recipe.load(Config, "finetune", arguments, steps=20, every_n_steps=10, held_out=64)
    return recipe.report(config, run(config))


if __name__ == "__main__":
    recipe.command(main)
