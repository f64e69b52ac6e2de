"""The fine-tuning recipe, on MiniLM's architecture made tiny and with random weights."""

import csv
import random

import pytest
import torch
from pytest import approx

from train import finetune


@pytest.mark.slow
def test_it_learns_a_users_file_and_the_bracket_sees_the_collapse(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = [f"w{number}" for number in range(40)]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    # Dropout's masks differ between builds of torch, and in 16 features they hide a collapse.
    options = sizes | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **options)
    transformers.BertModel(config).save_pretrained(tmp_path)
    rng = random.Random(0)
    with open(tmp_path / "texts.csv", "w", newline="") as file:
        texts = [
            (" ".join(rng.choices(words[i % 2 :: 2], k=rng.randint(3, 9))), "ab"[i % 2])
            for i in range(600)
        ]
        csv.writer(file).writerows([("text", "label"), *texts])
    flags = {"model": tmp_path, "data": tmp_path / "texts.csv", "out": tmp_path / "out"}
    flags |= {"layer": "encoder.encoder.layer.0", "steps": 60, "held_out": 100}
    # The collapsed features point another way at each step, so the rows come from only a few.
    flags |= {"every_n_steps": 3, "batch_size": 100}
    flags |= {"learning_rate": 5e-3, "collapse_rate": 3}
    results = finetune.main([f"--{name}={value}" for name, value in flags.items()])
    assert results["healthy_accuracy"] > 0.8 > results["collapsing_accuracy"]
    assert results["collapsing_upper"] < results["healthy_lower"]
    assert not any(record["saturated"] for record in results["history"])
    assert (tmp_path / "out" / "monitor.png").is_file()


def test_rankme_counts_equal_singular_values():
    assert finetune.rankme(torch.eye(5)[:3] * 7) == approx(3)
    assert finetune.rankme(torch.diag(torch.tensor([2.0, 1, 1]))) == approx(2**1.5)


def test_the_default_texts_are_balanced_and_distinct(monkeypatch):
    monkeypatch.setattr(finetune, "PACKAGES", ("gymnasium", "lightning"))
    monkeypatch.setattr(finetune, "SENTENCES_A_PACKAGE", 50)
    pairs = finetune.docstring_sentences(random.Random(0))
    assert [label for _, label in pairs] == ["gymnasium"] * 50 + ["lightning"] * 50


def test_a_bad_file_is_refused(tmp_path):
    path = tmp_path / "texts.csv"
    for content, message in [
        (b"sentence,label\na,b\n", "Row 1 .* text and label"),
        (b"text,label\na,b\n", "held_out is 500"),
        (b"text,label\n\xff,b\n", "UTF-8"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            finetune.main([f"--data={path}", "--out=null"])
