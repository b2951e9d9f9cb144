"""Which of a file's named arrays hold the inputs and the targets of each part."""

import re
from pathlib import Path

from exptrain.data.arrays import reading
from exptrain.data.parts import parts_by_name
from exptrain.errors import ConfigError, suggest

AUTO = "auto"


class ArrayNames:
    called = "array"

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names = path, names
        self._part_of_word = parts_by_name(word for name in names for word in _words(name))

    def find(self, key: str, name: str | None) -> str:
        """The one that `data.<key>` names, or else the only one with a usual name."""
        with reading.named(self.path):
            if name is not None:
                return reading.choose(self.names, key, name.strip("/"))
            usual = [own for own in self.names if role_of(own) == key]
            usual = [own for own in usual if self._part(own) in (None, "train")] or usual
            if len(usual) != 1:
                raise ConfigError(f"which {self.called} holds the {key}? Set data.{key}. {suggest('', self.names)}")
            return usual[0]

    def pair(self, part: str, given: list[str | None], training: list[str]) -> list[str] | None:
        """Those of `val` or `test`. `auto` takes those named like the training pair, if there are such."""
        keys = [f"{part}_inputs", f"{part}_targets"]
        found = [
            self._counterpart(trained, part) if name == AUTO else name and self.find(key, name)
            for key, name, trained in zip(keys, given, training, strict=True)
        ]
        if found[0] and found[1]:
            return [found[0], found[1]]
        if set(given) - {AUTO, None}:
            raise ConfigError(f"data.{keys[0]} and data.{keys[1]} go together. Set both.")
        return None

    def _counterpart(self, name: str, part: str) -> str | None:
        def rest(name: str) -> list[str]:
            return [word for word in _words(name) if word not in self._part_of_word]

        matches = [own for own in self.names if own != name and self._part(own) == part and rest(own) == rest(name)]
        return matches[0] if len(matches) == 1 else None

    def _part(self, name: str) -> str | None:
        return next((part for word, part in self._part_of_word.items() if word in _words(name)), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    words = [*_words(name), name.rpartition("/")[2]]  # `arr_0` is two words.
    roles = [key for word in words for key, usual in reading.USUAL_NAMES.items() if word in usual]
    return roles[-1] if roles else None
