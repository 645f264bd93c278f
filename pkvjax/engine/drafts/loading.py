"""From `LLM`'s `draft` to a drafter, or to the reason why it cannot be one."""

import os
from typing import Any

import tokenizers

from pkvjax._checks import positive_int
from pkvjax.engine.drafts.ledger import MAX_DRAFTS
from pkvjax.hub.text_files import TOKENIZER
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.mtp import MTPHead, load_mtp

NGRAM = "ngram"
Draft = CausalLM | MTPHead | str | None  # the only string is `NGRAM`


def check_arguments(draft: Any, count: Any, max_batch_tokens: int | None) -> int | None:
    """What can be checked before any weights are loaded. Returns `num_draft_tokens`."""
    if not isinstance(draft, str | os.PathLike | CausalLM | None):
        raise TypeError(
            f"draft must be 'ngram', 'mtp', or a CausalLM or its hub name or folder, "
            f"got {draft!r:.80}."
        )
    if draft is not None and max_batch_tokens == 1:
        raise ValueError("max_batch_tokens is 1, which leaves no room for drafts. Raise it.")
    if count is None:
        return None
    if draft is None:
        raise ValueError(f"num_draft_tokens is {count}, but draft is None. Pass draft='ngram'.")
    if (count := positive_int("num_draft_tokens", count)) > MAX_DRAFTS:
        raise ValueError(f"num_draft_tokens is {count}, but can be at most {MAX_DRAFTS}. Lower it.")
    return count


def check_takes_drafts(model: Any) -> None:
    """A model of the user's own gives logits only for a row's last token."""
    if type(model) is not CausalLM:
        raise ValueError(
            f"draft needs a CausalLM, but the model is a {type(model).__name__}. Leave it out."
        )
    if model._attention is not None:
        raise ValueError(
            "draft is set, but the model has attention of your own, which could give a token "
            "another result among drafts than alone. Leave out one of them."
        )


def load_draft(draft: Any, model: Any) -> Draft:
    if draft is None:
        return None
    check_takes_drafts(model)
    if isinstance(draft, str) and draft in (NGRAM, "mtp"):
        return NGRAM if draft == NGRAM else load_mtp(model)
    name = "the model given" if isinstance(draft, CausalLM) else str(draft)
    if not isinstance(draft, CausalLM):
        try:
            draft = CausalLM.from_pretrained(draft, dtype=model.dtype, mesh=model.mesh)
        except OSError as error:
            error.add_note(
                f"draft is {name!r}, and so names a model. Did you mean 'ngram' or 'mtp'?"
            )
            raise
    if draft._attention is not None or draft.mesh != model.mesh:
        raise ValueError(
            f"draft, {name}, must have the usual attention and the model's mesh, {model.mesh}. "
            "Give its hub name or folder instead."
        )
    if difference := _other_vocabulary(draft, model):
        raise ValueError(
            f"draft, {name}, has another vocabulary than the model: {difference}. Use a model "
            "with the same tokenizer, or 'ngram'."
        )
    return draft


def _other_vocabulary(draft: CausalLM, model: CausalLM) -> str | None:
    """Models of one tokenizer may pad their vocabularies differently, and add a few tokens."""
    files = [each._architecture.origin.text_files.get(TOKENIZER, b"") for each in (draft, model)]
    sizes = f"its vocab_size is {draft.vocab_size}, and not {model.vocab_size}"
    is_same_size = draft.vocab_size == model.vocab_size
    if not all(files) or (is_same_size and files[0] == files[1]):
        return None if is_same_size else sizes
    theirs, ours = (
        {id: token for token, id in tokenizers.Tokenizer.from_buffer(file).get_vocab().items()}
        for file in files
    )
    for id in sorted(theirs.keys() & ours.keys()):
        if theirs[id] != ours[id]:
            return f"its token {id} is {theirs[id]!r}, and not {ours[id]!r}"
    has_room = max(*theirs, *ours) < min(draft.vocab_size, model.vocab_size)
    return None if is_same_size or has_room else sizes
