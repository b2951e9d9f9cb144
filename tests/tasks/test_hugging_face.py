import copy

import datasets
import pytest
import tokenizers
import torch
import transformers
from torch.nn import functional
from transformers import BertForMaskedLM, BertForSequenceClassification, BertForTokenClassification, GPT2LMHeadModel

import exptrain
from tests import plain
from tests.harness import Command, Run, assert_close, refusal, train

RUN = ["trainer.precision=fp64", "trainer.shuffle=false", "trainer.epochs=2", "trainer.batch_size=8", "split.test=0"]
WORKERS = {1: ["strategy=single"], 3: ["strategy=ddp_cpu", "strategy.workers=3"]}
BERT = {
    **{"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 16},
}


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(["[PAD]", "[MASK]", *"abcdefghij"])}, "a")
    made = tokenizers.Tokenizer(words)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, pad_token="[PAD]", mask_token="[MASK]")


def sentences(count=21, seed=0, labels="sentence", length=None):
    generator, rows = torch.Generator().manual_seed(seed), []
    for row in range(count):
        ids = torch.randint(2, 12, (length or 3 + row * 5 % 7,), generator=generator).tolist()
        tags = [-100 if token > 8 or row < 3 else token % 3 for token in ids]  # The first share has no label at all.
        targets = {"sentence": {"label": ids[0] % 3}, "tokens": {"labels": tags}, None: {}}[labels]
        rows.append({"text": f"sentence {row}", "input_ids": ids, "attention_mask": [1] * len(ids), **targets})
    return datasets.Dataset.from_list(rows)


class PreciseGPT2(GPT2LMHeadModel):
    """Hugging Face rounds the scores to fp32 for its loss."""

    def loss_function(self, logits, labels, **_):
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def gpt2(kind):
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return kind(transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))


def bert(kind):
    return kind(transformers.BertConfig(**BERT, num_labels=3))


CASES = {
    "sentences": (lambda: bert(BertForSequenceClassification), "sentence", "DataCollatorWithPadding", {}, 1e-9),
    "tokens": (lambda: bert(BertForTokenClassification), "tokens", "DataCollatorForTokenClassification", {}, 1e-9),
    "next token": (lambda: gpt2(PreciseGPT2), None, "DataCollatorForLanguageModeling", {"mlm": False}, 1e-9),
    "fp32 loss": (lambda: gpt2(GPT2LMHeadModel), None, "DataCollatorForLanguageModeling", {"mlm": False}, 1e-6),
}


def collating(name, **options):
    return [
        f"loader.collate_fn._target_=transformers.{name}",
        f"loader.collate_fn.tokenizer._target_={__name__}.tokenizer",
        *(f"loader.collate_fn.{key}={value}" for key, value in options.items()),
    ]


def fit(model, data, collator, loss=lambda output, batch: output.loss):
    model = copy.deepcopy(model).double().train()
    optimizer, data = plain.sgd(model), data.remove_columns("text")
    for rows in plain.in_order(len(data), 8):
        optimizer.zero_grad()
        batch = collator([data[row] for row in rows.tolist()])
        loss(model(**batch), batch).backward()
        optimizer.step()
    return model.eval()


def assert_all_workers_trained(run):
    notes = " ".join(run.summary["notes"])
    assert "alone" not in notes and "plain loop" not in notes


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_the_models_own_loss_gives_a_plain_loops_weights_and_metrics(case, workers):
    build, labels, name, options, tolerance = CASES[case]
    model, data = build(), {"train": sentences(labels=labels), "val": sentences(11, 1, labels)}
    run = train(*RUN, *WORKERS[workers], *collating(name, **options), model=model, data=data)
    collator = getattr(transformers, name)(tokenizer(), **options)
    expected = fit(model, data["train"], collator)
    assert_close(run.weights(), expected, tolerance)
    assert_all_workers_trained(run)

    batch = collator(list(data["val"].remove_columns("text")))
    output = expected(**batch)
    said, true = output.logits.argmax(-1), batch["labels"]
    said, true = (said[:, :-1], true[:, 1:]) if labels is None else (said, true)
    assert run.series("val/loss")[-1] == pytest.approx(output.loss.item(), abs=tolerance)
    assert run.series("val/accuracy")[-1] == pytest.approx((said == true)[true != -100].double().mean().item())


def test_random_masks_are_the_same_on_any_number_of_workers():
    model, data = bert(BertForMaskedLM), {"train": sentences(labels=None), "val": sentences(11, 1, None)}
    masking = collating("DataCollatorForLanguageModeling", mlm_probability=0.3)
    one, three = (train(*RUN, *workers, *masking, model=model, data=data) for workers in WORKERS.values())
    assert_close(three.weights(), one.weights())
    assert three.summary["val"] == pytest.approx(one.summary["val"])
    assert_all_workers_trained(three)


def test_task_loss_replaces_the_models_own():
    model, data = gpt2(GPT2LMHeadModel), {"train": sentences(labels=None), "val": sentences(11, 1, None)}
    overrides = [*collating("DataCollatorForLanguageModeling", mlm=False), "task.loss.label_smoothing=0.2"]
    run = train(*RUN, *WORKERS[3], *overrides, model=model, data=data)

    def smoothed(output, batch):
        scores, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        return functional.cross_entropy(scores, labels, label_smoothing=0.2)

    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    assert_close(run.weights(), fit(model, data["train"], collator, smoothed))


def test_a_pretrained_model_and_a_saved_data_set_are_named_on_the_command_line():
    (model := bert(BertForSequenceClassification)).save_pretrained("pretrained")
    (data := sentences(length=5)).save_to_disk("sentences")
    command = Command(
        *("model=custom", "model._target_=transformers.AutoModelForSequenceClassification.from_pretrained"),
        *("model.pretrained_model_name_or_path=pretrained", "data=custom", "data.train.dataset_path=sentences"),
        *("data.train._target_=datasets.load_from_disk", "split.val=0", "tracking.enabled=false", "hydra.run.dir=run"),
        *RUN,
        *WORKERS[3],
    )
    assert command.wait() == 0, command.output
    expected = fit(model, data, transformers.default_data_collator)
    assert_close(Run("run").weights(), expected)
    assert_close(exptrain.load("run").state_dict(), expected)
    assert_all_workers_trained(Run("run"))


def test_a_model_from_a_config_trains_on_all_workers_with_dropout_and_stratified_parts():
    config = BERT | {"_target_": "transformers.AutoConfig.for_model", "model_type": "bert", "num_labels": 3}
    config["hidden_dropout_prob"] = 0.1
    run = train(
        *("model=custom", "model._target_=transformers.AutoModelForSequenceClassification.from_config"),
        *(f"model.config.{key}={value}" for key, value in config.items()),
        *("split=stratified", "trainer.epochs=1", "trainer.batch_size=8", "trainer.monitor=val/accuracy"),
        *WORKERS[3],
        *collating("DataCollatorWithPadding"),
        data=sentences(40),
    )
    assert set(run.summary["test"]) == {"loss", "accuracy"}
    assert_all_workers_trained(run)


def test_mistakes_name_the_key():
    given = {"model": bert(BertForSequenceClassification), "data": sentences(length=5)}
    assert "logits" in refusal("task.prediction_key=logit", **given)
    assert "task.whole_batch does not apply" in refusal("task.whole_batch=true", **given)
    splits = datasets.DatasetDict(train=sentences())
    assert "data.train.split=train" in refusal(model=given["model"], data={"train": splits})
