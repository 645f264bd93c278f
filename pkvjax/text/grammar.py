"""`Grammar`: the texts that a sample may have, as masks of tokens from llguidance."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from pkvjax.text.tokenizer import Tokenizer

# As `json.dumps` writes it. With free whitespace, a model may fill its sample with that.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_END = "<|end of the grammar|>"
_KEPT = 64  # checked grammars
# llguidance allows a whole class of tokens at once where all of it fits. Classes of many lengths
# spare it from trying every token near the end of a string of limited length.
_LENGTHS = (*range(2, 11), 12, 16, 30, "")
_TOKEN_CLASSES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _LENGTHS)]


@dataclasses.dataclass(frozen=True)
class Grammar:
    """The texts that a sample may have. Make one with `json_schema`, `regex` or `choice`."""

    kind: str
    source: str

    @classmethod
    def json_schema(cls, schema: Mapping[str, Any] | str) -> Self:
        """JSON that fits a schema, which is a dict or its text."""
        if not isinstance(schema, Mapping | str):
            raise TypeError(
                f"schema must be a dict or its JSON, got {schema!r:.80}. For a pydantic model, "
                "pass its model_json_schema()."
            )
        return cls("json_schema", schema if isinstance(schema, str) else json.dumps(dict(schema)))

    @classmethod
    def regex(cls, pattern: str) -> Self:
        """Text that a pattern matches whole. It may have no lookaround or backreference."""
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a string, got {pattern!r:.80}.")
        return cls("regex", pattern)

    @classmethod
    def choice(cls, strings: Iterable[str]) -> Self:
        """One of some strings."""
        is_many = isinstance(strings, Iterable) and not isinstance(strings, str)
        listed = list(strings) if is_many else []
        if not (listed and all(isinstance(each, str) for each in listed)):
            raise ValueError(f"strings must be a list of one or more strings, got {strings!r:.80}.")
        return cls("choice", json.dumps(listed))


@dataclasses.dataclass(frozen=True)
class Guide:
    """How far one sample has come in its grammar."""

    new_matcher: Callable[[], Any]
    compiler: "Compiler"

    @functools.cached_property
    def matcher(self) -> Any:
        # Copies of a matcher share a lock, so their masks would be computed one after another.
        return self.new_matcher()

    def from_the_start(self) -> "Guide":
        return dataclasses.replace(self)

    def push(self, token: int) -> bool:
        """Returns whether the text is now whole, and can take nothing more."""
        return self.matcher.consume_token(token) and self.matcher.is_stopped()

    def along(self, drafts: list[int]) -> list["Guide"]:
        """Itself, and a copy after each of `drafts` up to the first that it does not allow."""
        guides = [self]
        for token in itertools.takewhile((0).__le__, drafts):
            guides.append(Guide(guides[-1].matcher.deep_copy, self.compiler))
            if not guides[-1].matcher.try_consume_tokens([token]):
                return guides[:-1]
        return guides

    @property
    def error(self) -> str:
        """Why llguidance has given up, if it has."""
        return " ".join(self.matcher.get_error().split("<state>")[0].split())


class Compiler:
    """Grammars, for the tokens of one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        import llguidance  # which few programs need

        # A token of its own tells where the text may end, since end tokens differ by request.
        text, self._end = tokenizer.serialized_with(_END)
        self._size = max(vocab_size, self._end + 1)
        self._vocabulary = llguidance.LLTokenizer(text, self._size, self._end, _TOKEN_CLASSES)
        self._threads = llguidance.LLExecutor()
        self._compile = functools.lru_cache(_KEPT)(self._new_guide)

    def compile(self, name: str, grammar: Grammar) -> Guide:
        """Each sample needs one of its own, `from_the_start`."""
        try:
            return self._compile(grammar)
        except ValueError as error:
            raise ValueError(
                f"{name}, the {grammar.kind} {grammar.source!r:.80}, cannot be compiled: {error}. "
                "Correct it, or leave out what llguidance does not support."
            ) from error

    def _new_guide(self, grammar: Grammar) -> Guide:
        from llguidance import LLMatcher, grammar_from

        if grammar.kind == "json_schema":
            style: Any = _JSON_STYLE
            text = LLMatcher.grammar_from_json_schema(grammar.source, defaults=style)
        else:
            text = grammar_from(grammar.kind, grammar.source)  # type: ignore[arg-type]
        guide = Guide(functools.partial(LLMatcher, self._vocabulary, text, log_level=0), self)
        guide.matcher.compute_bitmask()  # which finds a grammar that has no text at all
        if guide.error:
            raise ValueError(guide.error)
        return guide

    def masks(
        self, guides: Mapping[int, tuple[Guide, Set[int]]], rows: int
    ) -> Int[np.ndarray, "rows words"]:
        """A bit for each token that a row may draw. Some rows have a guide and end tokens."""
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

        masks = allocate_token_bitmask(rows, self._size)
        matchers = [(guide.matcher, row) for row, (guide, _) in guides.items()]
        fill_next_token_bitmask_par(self._threads, matchers, masks)
        words, by_ends = masks.view(np.uint32), dict[Set[int], list[int]]()
        for row, (_, ends) in guides.items():
            by_ends.setdefault(ends, []).append(row)
        for ends, some in by_ends.items():
            may_end = words[some, self._end // 32] >> self._end % 32 & 1
            for index in np.flatnonzero(may_end):  # which is all that a failed matcher allows
                may_end[index] = not guides[some[index]][0].error
            for token in (self._end, *ends):
                words[some, token // 32] &= ~np.uint32(1 << token % 32)
            for token in ends:
                words[some, token // 32] |= may_end << token % 32
        return masks
