"""`LLM`: text in, text out."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax._checks import int_at_least, positive_int
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import CacheNeeds
from pkvjax.decoding.sampling import Sampling
from pkvjax.engine.delivery import OutputCollector
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.loading import load
from pkvjax.engine.progress import Progress, Stats, is_shown
from pkvjax.engine.requests import Checker
from pkvjax.engine.sequence import Chunk, Completion, Sequence
from pkvjax.engine.sizing import make_engine
from pkvjax.hub.files import Location
from pkvjax.text.detokenizer import detokenize
from pkvjax.text.encoding import NO_TOKENIZER, boolean, encode, token_ids

_GREEDY = Sampling()


class LLM:
    """Generates for any number of prompts, with continuous batching over one pool of pages.

    `name_or_folder` is a hub name, a folder, a loaded `CausalLM`, or a model of your own that
    `pkvjax.generate` can run and that has `spec` and `vocab_size`. A loaded model takes token
    lists, and text too if `tokenizer` names a checkpoint. By default the pool is sized from free
    memory and `max_seq_len` is the model's `max_context`. A step feeds at most `max_batch_tokens`
    tokens of at most `max_seqs` sequences. `progress=None` shows progress in a terminal or a
    notebook. With a `mesh`, or a model that has one, the weights and the pool are divided over it.
    `revision`, `adapter` and `batch_invariant` are those of `CausalLM.from_pretrained`.
    `free_windows` is that of `KVCache.create`. By default a `CausalLM` with a window has it, unless
    `num_pages` is given. `num_states` counts the states of recurrent layers, for rows and for
    prefixes, and by default it too follows from free memory.
    """

    @jax.transfer_guard("allow")  # loading the weights and making the pool are deliberate transfers
    def __init__(
        self,
        name_or_folder: Any,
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
        adapter: Location | None = None,
        free_windows: bool | None = None,
        batch_invariant: bool = False,
        num_states: int | None = None,
    ) -> None:
        num_pages = _optional_size("num_pages", num_pages)
        page_size = positive_int("page_size", page_size)
        max_seq_len = _optional_size("max_seq_len", max_seq_len)
        max_batch_tokens = _optional_size("max_batch_tokens", max_batch_tokens)
        max_seqs = _optional_size("max_seqs", max_seqs)
        num_states = _optional_size("num_states", num_states)
        model, self._tokenizer, eos_ids, suppressed = load(
            name_or_folder,
            tokenizer=tokenizer,
            revision=revision,
            adapter=adapter,
            dtype=dtype,
            mesh=mesh,
            max_seq_len=max_seq_len,
            cache_dtype=cache_dtype,
            batch_invariant=batch_invariant,
        )
        max_seq_len = max_seq_len or getattr(model, "max_context", None)
        if max_seq_len is None:
            raise ValueError(
                f"The model, a {type(model).__name__}, has no max_context. Pass max_seq_len, the "
                "most tokens that a prompt and its output may have together."
            )
        needs = CacheNeeds.of(model, dtype, mesh)
        self._engine = make_engine(
            model,
            needs,
            num_pages=num_pages,
            num_states=num_states,
            page_size=page_size,
            max_seq_len=max_seq_len,
            max_seqs=max_seqs,
            max_batch_tokens=max_batch_tokens,
            cache_dtype=needs.dtype if cache_dtype is None else cache_dtype,
            prefix_caching=bool(prefix_caching),
            free_windows=free_windows,
            suppressed=suppressed,
        )
        self._checker = Checker(
            self._tokenizer, eos_ids, model.vocab_size, max_seq_len, self._engine.sizes
        )
        self._shows_progress, self._progress = progress, Progress(notices=False)
        self._lock = threading.RLock()
        self._collectors: dict[int, OutputCollector] = {}  # by the thread that started each call
        # The samples from `submit` that `step` has yet to return, and those of them with news.
        self._pending: set[int] = set()
        self._inbox: dict[int, Sequence] = {}

    @property
    def model(self) -> Any:
        """The model. Assign new weights of the same shapes, or update them in place.

        Either way nothing is compiled again, unless LoRA comes, goes or changes its settings.
        Prefixes from the old weights are dropped, submitted samples are computed again and go on,
        and a stream ends.
        """
        return self._engine.weights.model

    @model.setter
    def model(self, model: Any) -> None:
        with self._lock:
            self._engine.set_model(model)
            for thread in list(self._collectors):
                self._end_call(thread)

    @property
    def cache(self) -> KVCache:
        """The cache as it is now, to look at. The next step donates it."""
        with self._lock, jax.transfer_guard("allow"):
            return self._engine.cache

    @property
    def stats(self) -> Stats:
        """The work of the latest call, or for `submit`, the work since the engine was last idle."""
        return self._progress.stats

    @property
    def num_pending(self) -> int:
        """The samples that `submit` has taken and `step` has not yet returned."""
        return len(self._pending)

    def encode(
        self, prompt: Any, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that `generate` would run for one prompt, however long it is."""
        return encode(
            "prompt",
            prompt,
            self._tokenizer,
            vocab_size=self._checker.vocab_size,
            chat_template_kwargs=chat_template_kwargs,
        ).tolist()

    def decode(self, tokens: Any, *, skip_special_tokens: bool = True) -> str:
        """The text of one list of token ids."""
        if self._tokenizer is None:
            raise ValueError(f"decode gives text, but {NO_TOKENIZER}.")
        ids = token_ids("tokens", tokens, self._checker.vocab_size, "one list of token ids")
        skips = boolean("skip_special_tokens", skip_special_tokens)
        return detokenize(self._tokenizer, (), ids.tolist(), ended=False, skip_special_tokens=skips)

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | Iterable[int],
        sampling: Sampling | Iterable[Sampling] = _GREEDY,
        n: int = 1,
        eos_ids: Iterable[int] | None = None,
        seed: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        top_logprobs: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> list[Completion]:
        """Continues each prompt `n` times. Sample `j` of prompt `i` is result `i * n + j`.

        A prompt is a string, a list of token ids, or a list of chat messages, to which the chat
        template is applied with `chat_template_kwargs`. A sample ends after `max_new_tokens`, a
        token in `eos_ids` (by default the checkpoint's) or a string in `stop`. `max_new_tokens`,
        `sampling` and `seed` are each one value, or a list with one for each prompt.

        The k-th call without a `seed` takes the seed k, counted from 0. A sample's random numbers
        depend only on its seed and its prompt. Its logits are rounded differently beside other
        prompts, which in bfloat16 often changes a token, unless the model is `batch_invariant`.

        If a sample's logits are NaN or ban every token, the others finish, and then this raises a
        `FloatingPointError`. Its `results` are theirs, with None for each sample that failed.
        """
        given = max_new_tokens, sampling, n, eos_ids, seed, stop, top_logprobs, chat_template_kwargs
        with self._lock:
            sequences = self._checker.sequences(prompts, *given, skip_special_tokens)
            results: list[Any] = [None] * len(sequences)
            try:
                with contextlib.closing(self._run(sequences, streams=False)) as finished:
                    for index, result in finished:
                        results[index] = result
            except FloatingPointError as error:
                error.results = results  # type: ignore[attr-defined]
                raise
        return results

    def stream(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | Iterable[int],
        sampling: Sampling | Iterable[Sampling] = _GREEDY,
        n: int = 1,
        eos_ids: Iterable[int] | None = None,
        seed: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        top_logprobs: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields a chunk for every token as it comes.

        Leaving the loop early frees the pages. New weights end the stream, and so does another
        call of `generate` or `stream` from the same thread.
        """
        given = max_new_tokens, sampling, n, eos_ids, seed, stop, top_logprobs, chat_template_kwargs
        with self._lock:
            sequences = self._checker.sequences(prompts, *given, skip_special_tokens, streams=True)
        return self._run(sequences, streams=True)

    def submit(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | Iterable[int],
        sampling: Sampling | Iterable[Sampling] = _GREEDY,
        n: int = 1,
        eos_ids: Iterable[int] | None = None,
        seed: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        top_logprobs: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> list[int]:
        """Queues what `generate` would run, and returns an id for each of its results, in order."""
        given = max_new_tokens, sampling, n, eos_ids, seed, stop, top_logprobs, chat_template_kwargs
        ids: list[int] = []
        try:
            with self._lock:
                sequences = self._checker.sequences(prompts, *given, skip_special_tokens)
                if not (self._pending or self._engine.live):
                    self._progress = Progress(notices=is_shown(self._shows_progress))
                ids = [sequence.id for sequence in sequences]
                with uninterrupted():
                    self._engine.add(sequences, self._inbox)
                    self._pending.update(ids)
            return ids
        except KeyboardInterrupt:
            self.cancel(ids)  # the caller never learnt of them
            raise

    def step(self) -> list[tuple[int, Completion]]:
        """Does a bounded amount of work, and returns the id and result of each finished sample.

        A sample whose logits are NaN or ban every token raises a `FloatingPointError` that has its
        `id`. The others lose nothing, and the next call goes on with them.
        """
        taken: dict[int, Sequence] = {}
        try:
            with self._lock:
                if self._pending:
                    self._engine.step(self._progress)
                done = [sequence for sequence in self._inbox.values() if sequence.is_done]
                failed = next((sequence for sequence in done if sequence.fault), None)
                taken = {sequence.id: sequence for sequence in ([failed] if failed else done)}
                self._forget(taken)
                if failed:
                    raise failed.error()
                results = [(each.id, each.completion(self._tokenizer)) for each in done]
            return results
        except KeyboardInterrupt:
            # The caller never got these, so the next step returns them.
            self._inbox.update(taken)
            self._pending.update(taken)
            raise

    def cancel(self, ids: int | Iterable[int]) -> None:
        """Drops submitted samples and frees their pages. Ids no longer pending are ignored."""
        given: Any = np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids
        given = given if isinstance(given, Iterable) else [given]
        ids = [int_at_least("ids", each, 0) for each in given]
        with self._lock:
            if ids and max(ids) >= self._checker.num_made:
                raise ValueError(f"ids holds {max(ids)}, which is no id that submit has returned.")
            ids = [each for each in ids if each in self._pending]
            with uninterrupted():
                self._engine.remove(ids)
                self._forget(ids)

    def release_memory(self) -> None:
        """Frees the pool, for a trainer in this process. Whatever next needs it makes it again.

        Cached prefixes are lost. Pending samples are computed again and go on.
        """
        with self._lock:
            self._engine.release_memory()

    def _run(self, sequences: list[Sequence], *, streams: bool) -> Generator[Any, None, None]:
        """Steps until `sequences` are done. Yields chunks, or else each index and its result."""
        engine, show = self._engine, is_shown(self._shows_progress)
        # A bar would be drawn over the text that a stream's reader prints.
        progress = Progress(notices=show, watched=sequences if show and not streams else None)
        collector, thread = OutputCollector(sequences, progress), threading.get_ident()
        try:
            with self._lock:
                self._end_call(thread)
                self._collectors[thread], self._progress = collector, progress
                engine.add(sequences, collector.inbox)
                weights = engine.refresh_weights()
            while collector.num_left:
                with self._lock:
                    is_stale = streams and engine.refresh_weights() != weights
                    if is_stale or self._collectors.get(thread) is not collector:
                        raise RuntimeError(
                            "This stream was ended by a later call or by new weights. A thread "
                            "runs one call at a time: read a stream to its end, or use submit."
                        )
                    engine.step(progress)
                    news = collector.chunks() if streams else collector.results(self._tokenizer)
                yield from news
        finally:
            progress.close()
            with self._lock:
                if self._collectors.get(thread) is collector:
                    self._end_call(thread)
        if collector.error is not None:
            raise collector.error

    def _forget(self, ids: Iterable[int]) -> None:
        for each in ids:
            self._pending.discard(each)
            self._inbox.pop(each, None)

    def _end_call(self, thread: int) -> None:
        if collector := self._collectors.get(thread):
            self._engine.remove(collector.ids)
            self._collectors.pop(thread, None)

    def __repr__(self) -> str:
        sizes = self._engine.sizes
        return f"LLM({self.model!r}, {sizes.num_pages} pages of {sizes.page_size} tokens)"


def _optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else positive_int(name, value)
