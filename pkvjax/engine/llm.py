"""`LLM`: text in, text out."""

import functools
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax._checks import check_instance, positive_int
from pkvjax._sharding import least_of_all_processes, num_shards
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.sampling import Sampling
from pkvjax.engine import encoding
from pkvjax.engine import prompts as arguments
from pkvjax.engine.buckets import Buckets, default_num_pages
from pkvjax.engine.detokenizer import Detokenizer, detokenize
from pkvjax.engine.loading import load
from pkvjax.engine.progress import Progress, Stats, is_watched
from pkvjax.engine.runner import Runner
from pkvjax.engine.scheduler import Scheduler
from pkvjax.engine.sequence import Chunk, Completion, Sequence
from pkvjax.hub.files import Location
from pkvjax.models.causal_lm import CausalLM

_GREEDY = Sampling()


class LLM:
    """Generates for any number of prompts, with continuous batching over one `KVCache`.

    `name_or_folder` is a hub name, a folder or a loaded `CausalLM`. A loaded one takes token lists,
    and text too if `tokenizer` names its checkpoint. By default the pool is sized from free memory
    and `max_seq_len` is the model's context. A step feeds at most `max_batch_tokens` tokens of at
    most `max_seqs` sequences. `progress=None` shows progress in a terminal or a notebook. With a
    `mesh`, or a model that has one, the weights and the pool are divided over its devices.
    """

    def __init__(
        self,
        name_or_folder: Location | CausalLM,
        *,
        dtype: DTypeLike | None = None,
        num_pages: int | None = None,
        page_size: int = 16,
        max_seq_len: int | None = None,
        max_batch_tokens: int | None = None,
        prefix_caching: bool = True,
        max_seqs: int | None = None,
        cache_dtype: DTypeLike | None = None,
        tokenizer: Location | None = None,
        progress: bool | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
    ) -> None:
        num_pages = _optional_size("num_pages", num_pages)
        page_size = positive_int("page_size", page_size)
        max_seq_len = _optional_size("max_seq_len", max_seq_len)
        max_batch_tokens = _optional_size("max_batch_tokens", max_batch_tokens)
        max_seqs = _optional_size("max_seqs", max_seqs)
        model, self._tokenizer, self._eos_ids = load(
            name_or_folder,
            tokenizer=tokenizer,
            revision=revision,
            dtype=dtype,
            mesh=mesh,
            max_seq_len=max_seq_len,
        )
        self._model: CausalLM = model
        self._max_seq_len = max_seq_len or model.max_context
        self._prefix_caching, self._progress = bool(prefix_caching), progress

        device = min(jax.tree.leaves(model)[0].sharding.addressable_devices, key=lambda d: d.id)
        self._buckets = Buckets.create(device, max_seqs, max_batch_tokens)
        cache_dtype = model.dtype if cache_dtype is None else cache_dtype
        if num_pages is None:
            token_bytes = model.spec.bytes_per_token(cache_dtype) // num_shards(model.mesh)
            num_pages = default_num_pages(
                device,
                page_bytes=page_size * token_bytes,
                page_size=page_size,
                max_seqs=self._buckets.max_seqs,
                max_seq_len=self._max_seq_len,
            )
            num_pages = least_of_all_processes(num_pages, model.mesh)
        new_cache = functools.partial(
            KVCache.create,
            model.spec,
            num_pages=num_pages,
            max_seqs=self._buckets.max_seqs,
            max_seq_len=min(self._max_seq_len, num_pages * page_size),
            page_size=page_size,
            dtype=cache_dtype,
            mesh=model.mesh,
        )
        self._runner = Runner(model, jax.default_device(device)(new_cache))
        self._stats = Stats()
        self._lock = threading.RLock()
        self._call: object | None = None

    @property
    def model(self) -> CausalLM:
        """The model. Assign new weights of the same shapes, or update them in place.

        Either way nothing is compiled again, and prefixes from the old weights are dropped.
        """
        return self._model

    @model.setter
    def model(self, model: CausalLM) -> None:
        check_instance("model", model, CausalLM, "Put weights into one with flax.nnx.update.")
        with self._lock:
            self._runner.leaves_of(model)
            self._end_call()
            self._runner.clear_prefixes()
            self._model = model

    @property
    def cache(self) -> KVCache:
        """The cache as it is now, to look at. The next step donates it."""
        return self._runner.cache

    @property
    def stats(self) -> Stats:
        """The tokens, steps, preemptions and seconds of the latest call."""
        return self._stats

    def encode(
        self, prompt: Any, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that `generate` would run for one prompt, however long it is."""
        return encoding.encode(
            "prompt",
            prompt,
            self._tokenizer,
            vocab_size=self._model.vocab_size,
            chat_template_kwargs=chat_template_kwargs,
        ).tolist()

    def decode(self, tokens: Any) -> str:
        """The text of one list of token ids, without special tokens."""
        return encoding.decode(tokens, self._tokenizer, vocab_size=self._model.vocab_size)

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | Iterable[int],
        sampling: Sampling = _GREEDY,
        n: int = 1,
        eos_ids: Iterable[int] | None = None,
        seed: int = 0,
        stop: str | Iterable[str] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Continues each prompt `n` times. Sample `j` of prompt `i` is result `i * n + j`.

        A prompt is a string, a list of token ids, or a list of chat messages, to which the chat
        template is applied with `chat_template_kwargs`. A sample ends after `max_new_tokens` (one
        number, or one for each prompt), a token in `eos_ids` (by default the checkpoint's) or a
        string in `stop`. It depends on `seed` and its prompt, and not on the other prompts.
        """
        sequences, ends = self._prepare(
            prompts, max_new_tokens, sampling, n, eos_ids, seed, stop, chat_template_kwargs
        )
        with self._lock:
            for _ in self._run(sequences, sampling, ends, streaming=False):
                pass
        return [self._completion(sequence, ends) for sequence in sequences]

    def stream(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | Iterable[int],
        sampling: Sampling = _GREEDY,
        n: int = 1,
        eos_ids: Iterable[int] | None = None,
        seed: int = 0,
        stop: str | Iterable[str] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields a chunk for every token as it comes.

        Leaving the loop early frees the pages. Another call, or new weights, ends the stream.
        """
        sequences, ends = self._prepare(
            prompts, max_new_tokens, sampling, n, eos_ids, seed, stop, chat_template_kwargs
        )
        if self._tokenizer is not None:
            for sequence in sequences:
                sequence.text = sequence.text or Detokenizer(self._tokenizer, sequence.prompt)
        return self._run(sequences, sampling, ends, streaming=True)

    def _prepare(
        self,
        prompts: Any,
        max_new_tokens: Any,
        sampling: Sampling,
        n: int,
        eos_ids: Any,
        seed: int,
        stop: Any,
        chat_template_kwargs: Any,
    ) -> tuple[list[Sequence], frozenset[int]]:
        """Checks the whole call before any of it runs. Returns its sequences and end tokens."""
        check_instance("sampling", sampling, Sampling, "Pass Sampling(temperature=...).")
        tokenizer, vocab_size, longest = self._tokenizer, self._model.vocab_size, self._max_seq_len
        ends = self._eos_ids if eos_ids is None else arguments.end_tokens(eos_ids, vocab_size)
        stop = arguments.stop_strings(stop, tokenizer)
        prompts, n = arguments.as_list(prompts), positive_int("n", n)
        arguments.check_count(len(prompts), n)
        limits = arguments.token_limits(max_new_tokens, len(prompts))
        encoded = []
        for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            name = f"prompts[{index}]"
            ids = encoding.encode(
                name,
                prompt,
                tokenizer,
                vocab_size=vocab_size,
                max_seq_len=longest,
                chat_template_kwargs=chat_template_kwargs,
            )
            arguments.check_length(name, len(ids), limit, longest)
            arguments.check_pages(name, len(ids), limit, self.cache)
            encoded.append(ids)
        sequences = arguments.make_sequences(encoded, limits, n, seed)
        if stop and tokenizer is not None:
            for sequence in sequences:
                sequence.text = Detokenizer(tokenizer, sequence.prompt, stop)
        return sequences, ends

    def _run(
        self, sequences: list[Sequence], sampling: Sampling, ends: frozenset[int], streaming: bool
    ) -> Generator[Chunk, None, None]:
        show = is_watched() if self._progress is None else self._progress
        # A bar would be drawn over the text that a stream's reader prints.
        progress = Progress(sequences, notices=show, bar=show and not streaming)
        try:
            with self._lock:
                self._call, self._stats = progress, progress.stats
                self._runner.begin(self._model, sampling, progress)
                steps = Scheduler(
                    sequences,
                    self._runner,
                    self._buckets,
                    progress.stats,
                    prefix_caching=self._prefix_caching,
                ).run()
            while (drawn := self._next_step(progress, steps)) is not None:
                texts = [
                    sequence.append(token, logprob, ends) for sequence, token, logprob in drawn
                ]
                progress.advance([sequence for sequence, _, _ in drawn])
                if streaming:
                    for (sequence, token, logprob), text in zip(drawn, texts, strict=True):
                        yield Chunk(sequence.index, text, token, logprob, sequence.finish_reason)
        finally:
            progress.close()
            if self._call is progress:
                self._end_call()

    def _next_step(self, call: object, steps: Iterator[list[Any]]) -> list[Any] | None:
        with self._lock:
            if self._call is not call:
                raise RuntimeError(
                    "This stream was ended by a later call or by new weights. An LLM runs one "
                    "call at a time: read a stream to its end first."
                )
            return next(steps, None)

    def _end_call(self) -> None:
        with self._lock:
            self._runner.end()
            self._call = None

    def _completion(self, sequence: Sequence, ends: frozenset[int]) -> Completion:
        text = None
        if sequence.text is not None:
            text = sequence.text.text
        elif self._tokenizer is not None:
            ended = sequence.tokens[-1] in ends
            text = detokenize(self._tokenizer, sequence.prompt, sequence.tokens, ended=ended)
        return Completion(
            text,
            sequence.tokens,
            sequence.logprobs,
            sequence.finish_reason or "length",
            sequence.num_cached_tokens,
            sequence.prompt.tolist(),
        )

    def __repr__(self) -> str:
        return f"LLM({self._model!r}, {self.cache!r})"


def _optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else positive_int(name, value)
