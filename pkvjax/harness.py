"""A model class for lm-evaluation-harness, which the `eval` extra installs.

`python -m pkvjax.harness` is the harness's own command, with this class as `--model pkvjax`.
"""

from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from pkvjax.decoding.sampling import Sampling
from pkvjax.engine.call import AdapterName
from pkvjax.engine.llm import LLM

_NEW_TOKENS = 256  # unless a task says otherwise, as in the harness's own classes


@register_model("pkvjax")
class HarnessLM(TemplateLM):
    """`pretrained` is an `LLM`, or what `LLM` takes with these `options`.

    `max_length` bounds the tokens that the model is fed, and a longer context loses its start.
    `request_adapter` is the `adapter` of every request. The engine makes its own batches on JAX's
    devices, so the harness's `batch_size`, `max_batch_size` and `device` have no effect.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        max_length: int | None = None,
        request_adapter: AdapterName = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise TypeError(f"pretrained is an LLM already, so leave out {', '.join(options)}.")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self._text, self._adapter = self.llm._text("HarnessLM"), request_adapter
        self._chat_options = chat_template_kwargs or {}
        self.tokenizer = self._text.wrapper
        most = self.llm._checker.sizes.max_seq_len - 1  # the last token counts, but is not fed
        self.max_length = most if max_length is None else max_length
        if not 0 < self.max_length <= most:
            raise ValueError(f"max_length is {max_length}. Give 1 to {most}, or raise max_seq_len.")

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context is scored after."""
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return str(self._text.folder).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._text.encode(string, add_special_tokens=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        options = {"continue_final_message": not add_generation_prompt} | self._chat_options
        return self._text.render_chat(chat_history, options)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request is a key for the harness's cache, a context and its continuation."""
        contexts = [
            context[-max(self.max_length + 1 - len(continuation), 1) :]
            for _, context, continuation in requests
        ]
        continuations = [continuation for *_, continuation in requests]
        results = self.llm.score(contexts, continuations, top_logprobs=1, adapter=self._adapter)
        answers = []
        for (key, *_), result in zip(requests, results, strict=True):
            is_greedy = result.top_tokens == [[token] for token in result.tokens]
            answers.append((sum(result.logprobs), is_greedy))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
        ]
        scores = self._loglikelihood_tokens([(None, *window) for _, window in windows])
        totals = [0.0] * len(requests)
        for (index, _), (score, _) in zip(windows, scores, strict=True):
            totals[index] += score
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        # Options belong to a call, and a task gives all its requests the same.
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(index)
        texts = [""] * len(requests)
        for indices in groups.values():
            contexts = [requests[index].args[0] for index in indices]
            results = self._generate(contexts, requests[indices[0]].args[1])
            for index, text in zip(indices, results, strict=True):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def _generate(self, contexts: list[str], given: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        stop, new_tokens, _ = map(options.pop, ("until", "max_gen_toks", "do_sample"))
        if (room := self.max_length - new_tokens) < 1:
            raise ValueError(
                f"max_gen_toks is {new_tokens}, which leaves no room for a context in "
                f"max_length={self.max_length}. Lower it."
            )
        results = self.llm.generate(
            [(self.tok_encode(context) or [self.prefix_token_id])[-room:] for context in contexts],
            max_new_tokens=new_tokens,
            sampling=Sampling(**options),
            stop=list(filter(None, stop)),
            adapter=self._adapter,
        )
        return [result.text or "" for result in results]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
