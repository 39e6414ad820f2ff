"""Hugging Face's models in the trainer, at a size that is made on the spot."""

import csv
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ddp.train.common import notices, user_code
from ddp.train.data import text
from ddp.train.data.tokenizer import load_tokenizer
from sample_data import assert_same, metrics, train_many
from tolerances import SGD_ROUNDING
from user_files import save_table

pytestmark = pytest.mark.examples
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", *"abcdefghij"]
HOLE = "encoder.layer.0.output.dense.weight"
SGD = ["--optimizer", "sgd", "--epochs", 2, "--batch-size", 5]
RUNS = {
    "classifier": [
        *SGD,
        "--model",
        "hf:bert",
        "--data",
        "reviews.csv",
        "--text",
        "REVIEW",
        "--target",
        "mood",
        "--tensorboard",
    ],
    "language": [*SGD, "--model", "hf:gpt", "--data", "noise.txt", "--lr", 0.3],
}
REVIEWS = ["--data", "reviews.csv", "--text", "review", "--target", "mood"]
RUNS["encoder"] = [*RUNS["language"], "--model", "hf:bert", "--epochs", 1]
RUNS["reads the last place"] = [*SGD, *REVIEWS, "--model", "hf:xlnet"]
RUNS["no pad token"] = [*SGD, *REVIEWS, "--model", "hf:gpt"]
ON_TWO_RANKS_ONLY = {
    "missing": [*RUNS["language"], "--model", "hf:./nowhere"],
    "never causal": [*RUNS["language"], "--model", "hf:xlnet"],
    "holed": [*SGD, *REVIEWS, "--model", "hf:holed"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import transformers

    folder, generator = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    bert = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    gpt = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    xlnet = transformers.XLNetConfig(
        vocab_size=len(WORDS), d_model=16, n_layer=1, n_head=2, dropout=0, summary_last_dropout=0
    )
    for name, config in {"bert": bert, "holed": bert, "gpt": gpt, "xlnet": xlnet}.items():
        weights = (model := transformers.AutoModel.from_config(config)).state_dict()
        if name == "holed":
            del weights[HOLE]
        model.save_pretrained(folder / name, state_dict=weights)
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=16, **inputs)
        if name == "gpt":
            tokenizer.pad_token, tokenizer.eos_token = None, "[UNK]"
        tokenizer.save_pretrained(folder / name)
    reviews = [
        [" ".join([WORDS[4 + n % 2], *WORDS[6 : 6 + n % 7]]), WORDS[4 + n % 2]] for n in range(31)
    ]
    save_table(folder / "reviews.csv", [["review", "mood"], *reviews])
    (folder / "noise.txt").write_text(" ".join(generator.choice(WORDS[6:], 2005)))
    assert train_many(folder, RUNS, ranks=1, env={}) == {}
    for log in folder.glob("output-*"):
        log.unlink()
    refusals = train_many(folder, RUNS | ON_TWO_RANKS_ONLY, ranks=2, env={})
    assert refusals.keys() == {"missing", "never causal"}
    assert "cannot load ./nowhere" in refusals["missing"]
    assert "hf:xlnet is not causal" in refusals["never causal"]
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_equal_one(folder, name):
    tolerance = 6 * SGD_ROUNDING  # the language model's rate is 6 times the default
    assert_same(*(folder / f"{ranks}-ranks" / name for ranks in (1, 2)), tolerance=tolerance)


def test_a_language_model_learns_no_more_than_random_text_holds(folder):
    from transformers import AutoModelForCausalLM

    run = folder / "2-ranks/language"
    # Ten equally likely words give log(10), and a model that had ruled one out would gain 0.105.
    assert metrics(run, "val")[-1]["loss"] == pytest.approx(math.log(10), abs=0.1)
    loaded = AutoModelForCausalLM.from_pretrained(run).state_dict()
    torch.testing.assert_close(dict(loaded), load_file(run / "model.safetensors"))


def test_an_encoder_is_made_causal(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder / "2-ranks/encoder")
    first, second = (model(torch.tensor([[6, 7, last]])).logits[0, :2] for last in (8, 9))
    assert torch.equal(first, second)


def test_warnings_come_once_for_the_job(folder):
    said = "".join(log.read_text() for log in folder.glob("output-*"))
    assert said.count(HOLE) == 1
    assert said.count("transformers: Model config: eos_token_id") == 1  # GPT-2's is out of range
    assert "new head   classifier" in said
    assert not any(noise in said for noise in ("LOAD REPORT", "it/s", "Token indices"))


@pytest.mark.parametrize(("words", "tokens"), [(550, 552), (598, 600), (599, 600)])
def test_a_text_is_cut_only_at_the_models_limit_and_that_is_said(
    folder, monkeypatch, words, tokens
):
    said = []
    monkeypatch.setattr(notices, "warn", lambda message, **_: said.append(message))
    tokenizer = load_tokenizer(str(folder / "gpt"))
    tokenizer.model_max_length = 600
    assert text.tokenised(tokenizer, ["a " * words], "test")["ends_test"].tolist() == [tokens]
    assert len(said) == (words + 2 > 600)  # with [CLS] and [SEP]


@pytest.mark.parametrize(("end", "pad"), [(5, 5), (50256, -1)])
def test_a_users_classifier_with_no_pad_id_is_given_one(tmp_path, end, pad):
    (file := tmp_path / "mine.py").write_text(
        "from transformers import GPT2Config, GPT2ForSequenceClassification as Classifier\n"
        f"config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, eos_token_id={end})\n"
        "def model(): return Classifier(config)"
    )
    assert user_code.make_module(f"{file}:model", pads=False).config.pad_token_id is None
    assert user_code.make_module(f"{file}:model").config.pad_token_id == pad


@pytest.mark.parametrize("name", ["classifier", "reads the last place", "no pad token"])
def test_hugging_face_predicts_what_we_do(folder, ddp_main, tmp_path, name):
    from transformers import pipeline

    run, data = folder / "2-ranks" / name, folder / "reviews.csv"
    assert ddp_main("predict", run, "--data", data, "--out", tmp_path / "p.csv").returncode == 0
    ours, texts = (
        list(csv.DictReader(p.read_text().splitlines())) for p in (tmp_path / "p.csv", data)
    )
    theirs = pipeline("text-classification", str(run / "best"))([row["review"] for row in texts])
    assert [row["prediction"] for row in ours] == [row["label"] for row in theirs]
    chances = [float(row[f"probability_{row['prediction']}"]) for row in ours]
    # Theirs come from unpadded batches, so float32 sums in another order: some 100 times 2**-24.
    assert chances == pytest.approx([row["score"] for row in theirs], abs=1e-5)


def test_tensorboard_reads_the_losses(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = folder / "2-ranks/classifier"
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss/val")
    assert [e.value for e in events] == pytest.approx([r["loss"] for r in metrics(run, "val")])
