"""The tokens of text that goes on from other tokens, which must stay as they are."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from pkvjax.text import chat
from pkvjax.text.detokenizer import detokenize
from pkvjax.text.tokenizer import Tokenizer

_REPLY = "Here stands the reply"


def encode_after(tokenizer: Tokenizer, before: Any, text: str) -> list[int]:
    """SentencePiece begins a text with a space, which one that goes on must not get."""

    def spells_it(ids: list[int]) -> bool:
        return detokenize(tokenizer, before, ids, ended=False, skip_special_tokens=False) == text

    alone = tokenizer.encode(text, add_special_tokens=False)
    if spells_it(alone):
        return alone
    start, whole = (tokenizer.encode(x, add_special_tokens=False) for x in ("\n", "\n" + text))
    return whole[len(start) :] if spells_it(whole[len(start) :]) else alone


def next_turn(
    tokenizer: Tokenizer,
    reply: Sequence[int],
    messages: chat.Messages,
    eos_ids: Set[int],
    options: Mapping[str, Any],
) -> list[int]:
    """What the chat template writes after a reply, for `messages` and the start of the next reply.

    Templates rewrite earlier turns, as by dropping their reasoning. So it is asked about a
    conversation that stands in for them, and only what follows that one's end token is kept.
    """
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}
    try:
        text = tokenizer.render_chat([question, answer, *messages], options)
    except ValueError:
        if not (calls := chat.calls_for(messages)):
            raise
        text = tokenizer.render_chat(
            [question, {**answer, "tool_calls": calls}, *messages], options
        )
    _, found, rest = text.partition(_REPLY)
    tokens = tokenizer.encode(found + rest, add_special_tokens=False)
    end = next((index for index, token in enumerate(tokens) if token in eos_ids), None)
    if end is None:
        raise ValueError(
            f"The chat template does not close a reply with any of the end tokens {sorted(eos_ids)}"
            ", so the next turn cannot be told from it. Append that turn's tokens yourself."
        )
    has_ended = bool(reply) and reply[-1] in eos_ids
    return tokens[end + has_ended :]
