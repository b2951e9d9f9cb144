"""The projects in examples/ train from their own folders, and resume to the same bits."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchvision
import transformers
from PIL import Image

import exptrain
from tests.harness import ROOT, Command, Run, assert_close, killed_and_resumed, needs_fashion_mnist, train

SMALL_RESNET_RUN = ["trainer.weights=imagenet.pt", "data.train.count=80", "data.test.count=8", "data.train.size=32"]
PRAISE, BLAME = "(4 (2 A) (4 (4 lovely) (2 film)))", "(0 (2 -LRB-) (0 (0 dull) (2 -RRB-)))"


def enter(name):
    local = shutil.ignore_patterns("outputs", "weights", "data")
    shutil.copytree(ROOT / "examples" / name, ".", ignore=local, dirs_exist_ok=True)


def write_treebank():
    Path("data/sst").mkdir(parents=True)
    for part in ("train", "dev", "test"):
        Path(f"data/sst/{part}.txt").write_text(f"{PRAISE}\n{BLAME}\n(2 (2 A) (2 café))\n" * 16, encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "overrides", "metrics"),
    [
        pytest.param("vae", [], ["train/reconstruction", "train/kl", "test/kl"], id="vae"),
        pytest.param("text", ["data.train.longest=40"], ["test/perplexity"], id="text"),
        pytest.param("fine_tuning", SMALL_RESNET_RUN, ["test/accuracy"], id="fine_tuning", marks=needs_fashion_mnist),
    ],
)
def test_an_example_trains_and_resumes_to_the_same_bits(name, overrides, metrics):
    enter(name)
    if name == "fine_tuning":
        torch.save(start := torchvision.models.resnet18().state_dict(), "imagenet.pt")
    # A schedule that spans the run would give the shorter run another first epoch.
    words = f"+experiment={name}", "strategy.workers=2", "scheduler=none", *overrides

    unbroken, resumed = train(*words, "trainer.epochs=2"), train(*words, "trainer.epochs=1")
    exptrain.resume(resumed.dir, "trainer.epochs=2", quiet=True)

    assert_close(resumed.weights(), unbroken.weights(), 0)
    assert unbroken.summary["strategy"] == "ddp_cpu"
    assert all(unbroken.series(metric) for metric in metrics)
    if name == "fine_tuning":
        changed = [key for key, value in unbroken.weights().items() if not torch.equal(value, start[key])]
        assert changed == ["fc.weight", "fc.bias"]
    else:
        assert unbroken.series("train/loss")[-1] < unbroken.series("train/loss")[0]


@needs_fashion_mnist
def test_the_dcgan_saves_a_grid_at_each_validation_and_resumes_to_the_same_bits():
    enter("dcgan")
    words = "+experiment=dcgan", "strategy.workers=2", "model.width=4", "trainer.batch_size=8", "trainer.eval_samples=8"
    words += "trainer.max_steps=6", "trainer.validate_every_steps=3"
    unbroken, resumed = train(*words), killed_and_resumed(*words, at_step=5)

    assert_close(resumed.weights(), unbroken.weights(), 0)
    assert all(unbroken.series(f"train/{phase}/loss") for phase in ("discriminator", "generator"))
    first, last = (Image.open(unbroken.dir / f"artifacts/samples-{step:09}.png") for step in (3, 6))
    assert first.size == last.size == (8 * 30 + 2,) * 2
    assert first.tobytes() != last.tobytes()


def test_the_gpt_warms_up_prints_a_sample_at_each_validation_and_resumes_to_the_same_bits():
    enter("char_gpt")
    write_treebank()
    words = "+experiment=char_gpt", "strategy.workers=2", "model.context=8", "model.width=16", "scheduler.warmup=4"
    words += "trainer.max_steps=12", "trainer.validate_every_steps=6", "trainer.log_every_steps=1"
    command = Command(*words, "tracking.enabled=false", "hydra.run.dir=run")
    assert command.wait() == 0, command.output

    run = Run("run")
    for step in (6, 12):
        sample = (run.dir / f"artifacts/sample-{step:09}.txt").read_bytes().decode()
        assert command.output.count(f"step {step} writes {sample!r}") == 1
    assert run.series("lr")[0] < max(run.series("lr")) == pytest.approx(0.01)
    assert run.series("val/loss")[1] < run.series("val/loss")[0]
    assert_close(killed_and_resumed(*words).weights(), run.weights(), 0)


def test_the_encoder_is_fine_tuned_and_predicts_from_raw_text():
    enter("encoder")
    write_treebank()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "lovely", "film", "(", "dull", ")"]
    Path("tiny").mkdir()
    Path("tiny/vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = transformers.BertTokenizer.from_pretrained("tiny")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    start = transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes, initializer_range=0.2))
    for part in (tokenizer, start):
        part.save_pretrained("tiny")
    words = "+experiment=encoder", "strategy.workers=2", "model.pretrained_model_name_or_path=tiny"
    run = train(*words, "optimizer.lr=0.02", "trainer.epochs=6", "trainer.best=last")

    assert (run.summary["samples"]["train"], run.summary["test"]["accuracy"]) == (32, 1)
    assert torch.equal(run.weights()["bert.embeddings.word_embeddings.weight"], start.get_input_embeddings().weight)
    lines = ["A lovely film", "(dull)"]
    Path("reviews.txt").write_text("\n".join(lines))
    assert Command("predict", run.dir, "reviews.txt", "--output", "out.csv").wait() == 0
    predicted = pd.read_csv("out.csv")
    scores = exptrain.load(run.dir)(**tokenizer(lines, return_tensors="pt")).logits
    assert list(predicted["prediction"]) == ["positive", "negative"]
    assert list(predicted["p(positive)"]) == pytest.approx(scores.softmax(1)[:, 1].tolist(), abs=1e-5)
