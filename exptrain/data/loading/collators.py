"""What Hugging Face's collators need."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def is_from_transformers(collate_fn: Any) -> bool:
    return getattr(collate_fn, "__module__", "").startswith("transformers.")


def without_text(sample: Any) -> Any:
    """A tokenised data set keeps its columns of text or words, of which those collators cannot make tensors."""
    if not isinstance(sample, Mapping):
        return sample
    return {key: value for key, value in sample.items() if not _is_text(value)}


def joined(batches: list[Mapping[str, Tensor]], tokenizer: Any) -> dict[str, Tensor]:
    """Batches of one sample each, padded into one."""
    fill = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id, "labels": -100}

    def join(key: str) -> Tensor:
        rows = [batch[key][0] for batch in batches]
        if not rows[0].ndim:
            return rows[0].new_tensor(rows)
        return pad_sequence(rows, True, fill.get(key) or 0, tokenizer.padding_side)

    return {key: join(key) for key in batches[0]}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and isinstance(value[0], str))
