"""Checks the arguments of a call, and turns its prompts into sequences."""

import dataclasses
import functools
import hashlib
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import numpy as np

from pkvjax._checks import check_instance, int_at_least, is_concrete, positive_int
from pkvjax.cache.sizes import TableSizes
from pkvjax.decoding.prompts import listed
from pkvjax.decoding.sampling import Sampling, is_greedy
from pkvjax.engine.adapters import Adapter
from pkvjax.engine.batched_sampling import history_width, pack_settings
from pkvjax.engine.call import Call
from pkvjax.engine.processors import Freezer
from pkvjax.engine.sequence import Request, Sequence
from pkvjax.text.continuation import encode_after
from pkvjax.text.detokenizer import Detokenizer
from pkvjax.text.encoding import NO_TOKENIZER, Tokens, boolean, encode, token_ids
from pkvjax.text.grammar import Compiler, Grammar
from pkvjax.text.tokenizer import Tokenizer

Value = TypeVar("Value")

MAX_SEQUENCES = 2**22


def as_list(prompts: Any, name: str = "prompts") -> list[Any]:
    """The prompts of a call. One string, token list or conversation counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes | set | frozenset) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"{name} must be a list of strings, token lists or conversations, "
            f"got {type(prompts).__name__}."
        )
    prompts = list(np.asarray(prompts) if hasattr(prompts, "__array__") else prompts)
    is_one = prompts and isinstance(prompts[0], Mapping | numbers.Integral)
    return [prompts] if is_one else prompts


def optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else positive_int(name, value)


def copied(value: Any) -> Any:
    """A copy of prompts or of a template's options, which their owner may go on to change."""
    if isinstance(value, dict):
        return {name: copied(each) for name, each in value.items()}
    if type(value) is list and value and not isinstance(value[0], int):
        return list(map(copied, value))
    return value.copy() if isinstance(value, list | np.ndarray) else value


def stop_strings(stop: Any, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) or not isinstance(stop, Iterable) else tuple(stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(
            f"stop must be a non-empty string or a list of them, got {stop!r}. "
            "For token ids, use eos_ids."
        )
    if strings and tokenizer is None:
        raise ValueError(f"stop strings need text, but {NO_TOKENIZER}.")
    return strings


def for_each_prompt(
    name: str, value: Any, num_prompts: int, check: Callable[[str, Any], Value]
) -> list[Value]:
    """An argument that is one value, or a list with one for each prompt."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        return [check(name, value)] * num_prompts
    values = list(value)
    if len(values) != num_prompts:
        raise ValueError(
            f"{name} has {len(values)} entries, but there are {num_prompts} prompts. "
            "Give one value, or one for each."
        )
    return [check(f"{name}[{index}]", each) for index, each in enumerate(values)]


def check_count(num_prompts: int, n: int) -> None:
    if num_prompts * n > MAX_SEQUENCES:
        raise ValueError(
            f"{num_prompts} prompts with n={n} make {num_prompts * n} sequences, past the limit "
            f"of {MAX_SEQUENCES} for one call. Split them over several."
        )


def check_pages(name: str, length: int, new: int, sizes: TableSizes) -> None:
    # The last token is never fed.
    if (pages := sizes.pages_to_hold(length + new - 1)) > sizes.num_pages:
        raise ValueError(
            f"{name} has {length} tokens, which with max_new_tokens={new} make {length + new} and "
            f"need {pages} pages of {sizes.page_size}, but the pool has {sizes.num_pages} pages "
            f"({sizes.num_pages * sizes.page_size} tokens). "
            "Raise num_pages, or lower max_new_tokens."
        )


@dataclasses.dataclass
class Checker:
    """Turns the arguments of a call into sequences, once all of them have passed."""

    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    vocab_size: int
    sizes: TableSizes
    max_seq_len: int  # as it was asked for, which the pool may be too small for
    find_adapter: Callable[[str, Any], Adapter | None]
    num_made: int = 0
    num_unseeded: int = 0  # calls, each of which took its number as its seed

    def prepare(self, call: Call, *, streams: bool = False) -> Callable[[], list[Sequence]]:
        """Does what is quick, in any thread, and returns a function for the rest.

        That gives `n` sequences for each prompt, with consecutive ids.
        """
        prompts, n = as_list(call.prompts), positive_int("n", call.n)
        check_count(len(prompts), n)

        def each(name: str, check: Callable[[str, Any], Value]) -> list[Value]:
            return for_each_prompt(name, getattr(call, name), len(prompts), check)

        limits, samplings = each("max_new_tokens", optional_size), each("sampling", self._sampling)
        seeds = (
            None if call.seed is None else each("seed", functools.partial(int_at_least, minimum=0))
        )
        adapters, grammars = each("adapter", self.find_adapter), each("grammar", self._grammar)
        skips = boolean("skip_special_tokens", call.skip_special_tokens)
        ends = self.eos_ids
        if call.eos_ids is not None:
            ids = token_ids("eos_ids", listed(call.eos_ids), self.vocab_size, "token ids")
            ends = frozenset(ids.tolist())
        stop, top = stop_strings(call.stop, self.tokenizer), self._top_logprobs(call.top_logprobs)
        freezer, room = Freezer(self.vocab_size, self.sizes.max_seqs), self.sizes.max_seq_len
        processors = [
            None
            if (function := sampling.process_logits) is None
            else freezer.freeze(f"prompts[{index}]", function, history_width(limit or room, room))
            for index, (sampling, limit) in enumerate(zip(samplings, limits, strict=True))
        ]

        def request(index: int) -> Request:
            name, limit = f"prompts[{index}]", limits[index]
            tokens = self._encode(name, prompts[index], limit or 1, call.chat_template_kwargs)
            limit = limit or max(room - len(tokens), 1)
            check_pages(name, len(tokens), limit, self.sizes)
            request = Request(name, tokens, limit, samplings[index], ends, top, skips, bool(stop))
            request.processor, request.adapter = processors[index], adapters[index]
            if named := grammars[index]:
                request.guide = self._compiler.compile(*named)
            return request

        def sequences() -> list[Sequence]:
            requests = list(map(request, range(len(prompts))))
            own_seeds = seeds or [self.num_unseeded] * len(requests)
            made = self._numbered(_sample_keys(requests, own_seeds, n))
            for sequence in made:
                own = sequence.request
                sequence.guide = own.guide and own.guide.from_the_start()
                if self.tokenizer is not None and (stop or streams):
                    sequence.detokenizer = Detokenizer(
                        self.tokenizer, own.prompt, stop, skip_special_tokens=skips
                    )
            self.num_unseeded += seeds is None
            return made

        return sequences

    def to_score(
        self, prompts: Any, completions: Any, top_logprobs: Any, adapter: Any, options: Any
    ) -> list[Sequence]:
        """One for each prompt. `options` are for the chat template."""
        prompts, top = as_list(prompts), self._top_logprobs(top_logprobs)
        check_count(len(prompts), 1)
        adapters = for_each_prompt("adapter", adapter, len(prompts), self.find_adapter)
        if completions is not None:
            completions = as_list(completions, "completions")
            if len(completions) != len(prompts):
                raise ValueError(
                    f"completions has {len(completions)} entries, but there are {len(prompts)} "
                    "prompts. Give one for each."
                )
        requests = []
        for index, prompt in enumerate(prompts):
            tokens = self._encode(name := f"prompts[{index}]", prompt, 0, options)
            if completions is None:
                tokens, targets = tokens[:1], tokens[1:]
            else:
                targets = self._completion(f"completions[{index}]", completions[index], tokens)
            check_pages(name, len(tokens), len(targets), self.sizes)
            fed = np.concatenate([tokens, targets])[: len(tokens) + len(targets) - 1]
            request = Request(
                name, fed if len(targets) else tokens, 1, Sampling(), frozenset(), top
            )
            request.targets, request.adapter = targets, adapters[index]
            requests.append(request)
        sequences = self._numbered((request, b"") for request in requests)
        for sequence in sequences:
            if not np.size(sequence.request.targets):  # type: ignore[arg-type]
                sequence.finish_reason = "length"
        return sequences

    def _numbered(self, samples: Iterable[tuple[Request, bytes]]) -> list[Sequence]:
        sequences: list[Sequence] = []
        for index, (request, key) in enumerate(samples):
            request.id = request.id or self.num_made + index + 1
            settings = pack_settings(request, key)
            sequences.append(Sequence(self.num_made + index, request, settings, index))
        self.num_made += len(sequences)
        return sequences

    def _encode(self, name: str, prompt: Any, new_tokens: int, options: Any) -> Tokens:
        sizes: Any = {"vocab_size": self.vocab_size, "max_seq_len": self.max_seq_len}
        sizes["max_new_tokens"] = new_tokens
        return encode(name, prompt, self.tokenizer, **sizes, chat_template_kwargs=options)

    def _completion(self, name: str, completion: Any, prompt: Tokens) -> Tokens:
        if isinstance(completion, str):
            if self.tokenizer is None:
                raise ValueError(f"{name} is text, but {NO_TOKENIZER}, or pass token ids.")
            completion = encode_after(self.tokenizer, prompt, completion)
        tokens = token_ids(name, completion, self.vocab_size, "a string or a list of token ids")
        if (total := len(prompt) + len(tokens)) > self.max_seq_len:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, which with its prompt make {total}, past "
                f"max_seq_len={self.max_seq_len}. Shorten one of them."
            )
        return tokens

    def _top_logprobs(self, count: Any) -> int:
        if (count := int_at_least("top_logprobs", count, 0)) > self.vocab_size:
            raise ValueError(
                f"top_logprobs is {count}, but the model has only {self.vocab_size} tokens. "
                "Lower it."
            )
        return count

    @functools.cached_property
    def _compiler(self) -> Compiler:
        assert self.tokenizer is not None
        return Compiler(self.tokenizer, self.vocab_size)

    def _grammar(self, name: str, grammar: Any) -> tuple[str, Grammar] | None:
        if grammar is None:
            return None
        check_instance(name, grammar, Grammar, "Use Grammar.json_schema, .regex or .choice.")
        if self.tokenizer is None:
            raise ValueError(f"{name} needs text, but {NO_TOKENIZER}.")
        return name, grammar

    def _sampling(self, name: str, sampling: Any) -> Sampling:
        check_instance(name, sampling, Sampling, "Pass Sampling(temperature=...).")
        if not is_concrete(sampling):
            raise TypeError(
                f"{name} is traced, but LLM runs outside jit. Use pkvjax.generate there."
            )
        return sampling


def _sample_keys(
    requests: list[Request], seeds: list[int], n: int
) -> Iterator[tuple[Request, bytes]]:
    """A random key for each sample, from its seed, its prompt and its number among their samples.

    So other prompts have no effect on it, and repeats differ. Greedy ones are counted apart.
    """
    seen: Counter[Hashable] = Counter()
    for request, seed in zip(requests, seeds, strict=True):
        request.digest = content = hashlib.blake2s(request.prompt.astype("<i4").tobytes()).digest()
        same = content, seed, is_greedy(request.sampling)
        for sample in range(seen[same], seen[same] + n):
            key = hashlib.blake2s(content + f"{seed} {sample}".encode(), digest_size=8)
            yield request, key.digest()
        seen[same] += n
