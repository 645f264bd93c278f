"""`LLM`: text in, text out."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax._checks import check_instance, int_at_least, positive_int
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import CacheNeeds
from pkvjax.engine.adapters import Adapter, Names
from pkvjax.engine.call import AdapterName, Call, takes_fields_of
from pkvjax.engine.coroutines import Coroutines
from pkvjax.engine.delivery import Collector, Desk
from pkvjax.engine.drafts.loading import check_arguments, load_draft
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.loading import check_devices, load
from pkvjax.engine.progress import Progress, Stats, is_shown
from pkvjax.engine.replicas import Replicas
from pkvjax.engine.requests import Checker, as_list, copied, optional_size
from pkvjax.engine.results import Chunk, Completion
from pkvjax.engine.sequence import Sequence
from pkvjax.engine.sizing import make_engines
from pkvjax.hub.files import Location
from pkvjax.text.chat import Messages, check_options
from pkvjax.text.continuation import next_turn
from pkvjax.text.detokenizer import detokenize
from pkvjax.text.encoding import NO_TOKENIZER, boolean, encode, token_ids
from pkvjax.text.tokenizer import Tokenizer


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
    prefixes, and by default it too follows from free memory. Each of `devices` gets a replica of
    the model and a pool. A step has requests of at most `max_adapters` added adapters.

    `draft` guesses tokens ahead, which saves time and changes no sample. It is "ngram" for lookup
    in the prompt and its earlier samples, "mtp" for the checkpoint's own head, or a smaller model
    with the same tokenizer. By default the engine chooses `num_draft_tokens` for each step.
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
        max_adapters: int = 8,
        devices: Iterable[jax.Device] | None = None,
        draft: Any = None,
        num_draft_tokens: int | None = None,
    ) -> None:
        num_pages = optional_size("num_pages", num_pages)
        page_size = positive_int("page_size", page_size)
        max_seq_len = optional_size("max_seq_len", max_seq_len)
        max_batch_tokens = optional_size("max_batch_tokens", max_batch_tokens)
        max_seqs = optional_size("max_seqs", max_seqs)
        num_states = optional_size("num_states", num_states)
        max_adapters = positive_int("max_adapters", max_adapters)
        num_draft_tokens = check_arguments(draft, num_draft_tokens, max_batch_tokens)
        devices = check_devices(devices, getattr(name_or_folder, "mesh", None) or mesh)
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
        replicas = make_engines(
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
            max_adapters=max_adapters,
            devices=devices,
            draft=load_draft(draft, model),
            num_draft_tokens=num_draft_tokens,
        )
        self._weights, self._desk = replicas.weights, Desk(replicas)
        self._adapters = Names(lambda: replicas.weights.model)
        self._checker = Checker(
            self._tokenizer,
            eos_ids,
            model.vocab_size,
            replicas.sizes,
            max_seq_len,
            self._adapters.find,
        )
        self._shows_progress = progress
        self._submitted = Collector(self._tokenizer)
        self._coroutines = Coroutines(self._desk, functools.partial(_joining, progress))
        self._has_peers = needs.mesh is not None and len(needs.mesh.local_devices) < needs.mesh.size

    @property
    def model(self) -> Any:
        """The model. To assign it is to call `update`, and so is to change its weights in place."""
        return self._weights.model

    @model.setter
    def model(self, model: Any) -> None:
        self.update(model)

    def update(self, model: Any, *, keep_cache: bool = False) -> None:
        """Takes new weights of the same shapes, with which pending samples go on.

        Those are computed again, unless `keep_cache` lets them attend to the keys that they have.
        No later request finds a prefix from the old weights. Nothing is compiled again, unless
        LoRA comes, goes or changes its settings.
        """
        keeps = boolean("keep_cache", keep_cache)
        self._desk.use(lambda replicas: replicas.update(model, keep_cache=keeps))

    @property
    def weight_version(self) -> int:
        """How often the weights have changed."""

        def count(replicas: Replicas) -> int:
            replicas.weights.doubt()
            replicas.refresh_weights()
            replicas.unload_if_idle()
            return replicas.weight_version

        return self._desk.use(count)

    @jax.transfer_guard("allow")
    def add_adapter(self, name: str, source: Any) -> None:
        """Lets requests choose the LoRA of `source`: a model, a folder or a hub name. It is copied.

        It replaces any adapter of that name. A request keeps the adapter that it was made with.
        """
        if not (isinstance(name, str) and name):
            raise TypeError(f"name must be a string that is not empty, got {name!r:.80}.")
        adapter = Adapter.read(source, self._adapters.model_for("add_adapter"))
        self._desk.use(lambda replicas: replicas.expect(adapter))
        self._adapters.added[name] = adapter

    def remove_adapter(self, name: str) -> None:
        """Pending samples that have it still finish."""
        self._adapters.named("name", name)
        del self._adapters.added[name]

    @property
    def cache(self) -> KVCache:
        """The cache as it is now, of the first replica, to look at. The next step donates it."""
        with jax.transfer_guard("allow"):
            return self._desk.use(lambda replicas: replicas.engines[0].cache)

    @property
    def stats(self) -> Stats:
        """The work of the latest call, or for `submit` and coroutines, since it was last idle."""
        return self._desk.progress.stats

    @property
    def num_pending(self) -> int:
        """The samples that `submit` has taken and `step` has not yet returned."""
        return len(self._submitted.pending)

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
        tokenizer = self._text("decode")
        ids = token_ids("tokens", tokens, self._checker.vocab_size, "one list of token ids")
        skips = boolean("skip_special_tokens", skip_special_tokens)
        return detokenize(tokenizer, (), ids.tolist(), ended=False, skip_special_tokens=skips)

    def next_turn(
        self,
        result: Completion,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the next reply: the tokens of `result` as they are, then `messages`."""
        check_instance("result", result, Completion, "Pass one of the results of generate.")
        if not (isinstance(messages, list | tuple) and messages):
            raise TypeError(f"messages must be a list of chat messages, got {messages!r:.80}.")
        tokenizer, options = self._text("next_turn"), check_options(chat_template_kwargs)
        turn = next_turn(tokenizer, result.tokens, messages, self._checker.eos_ids, options)
        return result.prompt_tokens + result.tokens + turn

    def parse(
        self, result: Completion, *, template: Any = None, tools: Any = None
    ) -> dict[str, Any]:
        """A reply as a chat message, with its reasoning and tool calls.

        `template` and `tools` are those of transformers' `parse_response`. The template is by
        default the `response_template` of the tokenizer.
        """
        check_instance("result", result, Completion, "Pass one of the results of generate.")
        return self._text("parse").parse_reply(result.prompt_tokens, result.tokens, template, tools)

    @takes_fields_of(Call)
    def generate(self, call: Call) -> list[Completion]:
        """Continues each prompt `n` times. Sample `j` of prompt `i` is result `i * n + j`.

        A prompt is a string, a list of token ids, or a list of chat messages, to which the chat
        template is applied with `chat_template_kwargs`. A sample ends after `max_new_tokens` (by
        default at the end of the context), a token in `eos_ids` (by default the checkpoint's) or a
        string in `stop`. Its text fits any `grammar`. `adapter` is None for the model as it is,
        False for that without its LoRA, or a name from `add_adapter`. Those two, `max_new_tokens`,
        `sampling` and `seed` are each one value, or a list with one for each prompt.

        The k-th call without a `seed` takes the seed k, counted from 0. A sample's random numbers
        depend only on its seed and its prompt. Its logits are rounded differently beside other
        prompts, which in bfloat16 often changes a token, unless the model is `batch_invariant`.

        If a sample's logits are NaN or ban every token, the others finish, and then this raises a
        `FloatingPointError`. Its `results` are theirs, with None for each sample that failed.
        """
        return self._results(self._sequences(self._checker.prepare(call)))

    @takes_fields_of(Call)
    def stream(self, call: Call) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields a chunk for every token. Leaving the loop frees the pages."""
        sequences = self._sequences(self._checker.prepare(call, streams=True))
        # A bar would be drawn over the text that a stream's reader prints.
        progress = functools.partial(Progress, notices=is_shown(self._shows_progress), is_own=True)
        return self._desk.run(Collector(self._tokenizer, streams=True), sequences, progress)

    @takes_fields_of(Call)
    async def agenerate(self, call: Call) -> list[Completion]:
        """`generate`, without blocking the event loop. Cancelling it frees the pages."""
        collector = Collector(self._tokenizer)
        async for _ in self._in_background(collector, call):
            pass
        return collector.results

    @takes_fields_of(Call)
    def astream(self, call: Call) -> AsyncGenerator[Chunk, None]:
        """`stream`, for `async for`."""
        return self._in_background(Collector(self._tokenizer, streams=True), call)

    def score(
        self,
        prompts: Any,
        completions: Any = None,
        *,
        top_logprobs: int = 0,
        adapter: AdapterName | Iterable[AdapterName] = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """The results that `generate` would give if it drew `completions`, one for each prompt.

        A completion is a string or a list of token ids. Without them, each prompt is cut after its
        first token, and the rest is scored.
        """
        given = prompts, completions, top_logprobs, adapter, chat_template_kwargs
        return self._results(self._sequences(functools.partial(self._checker.to_score, *given)))

    @takes_fields_of(Call)
    def submit(self, call: Call) -> list[int]:
        """Queues what `generate` would run, and returns an id for each of its results, in order."""
        ids: list[int] = []
        try:
            sequences = self._sequences(self._checker.prepare(call))
            ids = [sequence.id for sequence in sequences]
            progress = _joining(self._shows_progress)
            self._desk.open(self._submitted, sequences, progress)
            return ids
        except KeyboardInterrupt:
            self.cancel(ids)  # the caller never learnt of them
            raise

    def step(self) -> list[tuple[int, Completion]]:
        """Does a bounded amount of work, and returns the id and result of each finished sample.

        A sample whose logits are NaN or ban every token raises a `FloatingPointError` that has its
        `id`. The others lose nothing, and the next call goes on with them.
        """
        submitted, taken = self._submitted, list[Sequence]()

        def take(_: Replicas) -> None:
            done = [sequence for sequence in submitted.inbox.values() if sequence.is_done]
            taken.extend([sequence for sequence in done if sequence.fault][:1] or done)
            submitted.forget([sequence.id for sequence in taken])

        try:
            if submitted.pending:
                self._desk.step()
            self._desk.use(take)
            if taken and taken[0].fault:
                raise taken[0].error()
            results = [(each.id, each.completion(self._tokenizer)) for each in taken]
            return results
        except KeyboardInterrupt:
            submitted.add(taken)  # the caller never got these, so the next step returns them
            raise

    def peek(self, ids: int | Iterable[int]) -> list[Completion | None]:
        """What submitted samples have so far, with None for each id that is no longer pending."""
        checked = self._checked_ids(ids)
        return self._desk.use(lambda _: list(map(self._submitted.so_far, checked)))

    def cancel(self, ids: int | Iterable[int]) -> list[Completion | None]:
        """Drops submitted samples, frees their pages, and returns what `peek` would have."""
        checked = self._checked_ids(ids)

        def drop(replicas: Replicas) -> list[Completion | None]:
            results = self.peek(checked)
            with uninterrupted():
                replicas.remove([each for each in checked if each in self._submitted.pending])
                self._submitted.forget(checked)
            return results

        return self._desk.use(drop)

    def release_memory(self) -> None:
        """Frees the pool, for a trainer in this process. Whatever next needs it makes it again.

        Cached prefixes are lost. Pending samples are computed again and go on.
        """
        self._desk.use(Replicas.release_memory)

    def _sequences(self, make: Callable[[], list[Sequence]]) -> list[Sequence]:
        """One call at a time takes ids and a seed."""
        return self._desk.use(lambda _: make())

    def _results(self, sequences: list[Sequence]) -> list[Completion]:
        collector, show = Collector(self._tokenizer), is_shown(self._shows_progress)
        options: Any = {"notices": show, "watched": sequences if show else None, "is_own": True}
        steps = self._desk.run(collector, sequences, functools.partial(Progress, **options))
        with contextlib.closing(steps):
            next(steps, None)  # it yields nothing
        return collector.results

    def _in_background(self, collector: Collector, call: Call) -> AsyncGenerator[Chunk, None]:
        if self._has_peers:
            raise ValueError(
                "The mesh has several processes, which must all take the same steps, and a "
                "coroutine's depend on time. Use generate, or submit and step."
            )
        prompts, options = copied(as_list(call.prompts)), copied(call.chat_template_kwargs)
        call = dataclasses.replace(call, prompts=prompts, chat_template_kwargs=options)
        return self._coroutines.run(
            collector, self._checker.prepare(call, streams=collector.streams)
        )

    def _checked_ids(self, ids: Any) -> list[int]:
        given = np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids
        given = given if isinstance(given, Iterable) else [given]
        ids = [int_at_least("ids", each, 0) for each in given]
        if ids and max(ids) >= self._checker.num_made:
            raise ValueError(f"ids holds {max(ids)}, which is no id that submit has returned.")
        return ids

    def _text(self, name: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{name} needs text, but {NO_TOKENIZER}.")
        return self._tokenizer

    def __repr__(self) -> str:
        sizes = self._checker.sizes
        return f"LLM({self.model!r}, {sizes.num_pages} pages of {sizes.page_size} tokens)"


def _joining(progress: bool | None) -> Progress:
    """For a call that counts with the others until the engine is idle."""
    return Progress(notices=is_shown(progress))
