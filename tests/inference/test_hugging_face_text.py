"""From raw text to the predictions of a Hugging Face model, against the model called by hand."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers

import exptrain
from tests.export.test_export import finish, served
from tests.harness import train

LINES = ["a b c", "d", "c c a b d"]


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["[PAD]", *"abcd"])}, "a"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, pad_token="[PAD]")


def encode(line):
    return tokenizer()(line)


def prepare(line):
    return {"text": line, **encode(line)}


def bert(per_token):
    sizes = {
        "vocab_size": 5,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    kind = transformers.BertForTokenClassification if per_token else transformers.BertForSequenceClassification
    return kind(transformers.BertConfig(**sizes, num_labels=3, initializer_range=0.5))


def sentences(per_token):
    encoded = [prepare(line) for line in LINES]
    return [{**one, "labels": [n] * len(one["input_ids"]) if per_token else n} for n, one in enumerate(encoded)] * 8


@pytest.mark.parametrize("per_token", [False, True])
def test_raw_text_is_classified(per_token):
    collator = "DataCollatorForTokenClassification" if per_token else "DataCollatorWithPadding"
    run = train(
        *("model=custom", f"model._target_={__name__}.bert", f"model.per_token={per_token}", "trainer.epochs=1"),
        *("data=custom", f"data.train._target_={__name__}.sentences", f"data.train.per_token={per_token}"),
        f"loader.collate_fn._target_=transformers.{collator}",
        f"loader.collate_fn.tokenizer._target_={__name__}.tokenizer",
        f"data.prepare={__name__}.prepare",
    )
    model = exptrain.load(run.dir)
    with torch.no_grad():
        scores = [model(**tokenizer()(line, return_tensors="pt")).logits[0] for line in LINES]
    expected = [each.softmax(-1).movedim(-1, 0) for each in scores]
    Path("lines.txt").write_text("\n".join(LINES))
    for more in ([], ["loader.collate_fn=null", f"data.prepare={__name__}.encode"]):
        finish("predict", run.dir, "lines.txt", *more, "-o", "out.pt")
        torch.testing.assert_close(list(torch.load("out.pt", weights_only=True)["probabilities"]), expected)
    finish("export", run.dir)
    response = served(run.dir / "model", pd.DataFrame({"input": LINES}))
    for ours, theirs in zip(response["probabilities"], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
