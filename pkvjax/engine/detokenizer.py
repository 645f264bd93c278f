"""Text from tokens as they arrive, at a constant cost for each."""

from pkvjax.hub.tokenizer import Tokenizer

# What a decoder gives for bytes that are not, or not yet, a character.
_UNFINISHED = "\ufffd"
_MAX_CHARACTER_BYTES = 4
_MAX_HELD_TOKENS = 16


class TextStream:
    """Gives out text once no later token can change it or make it the start of a stop string.

    A token's text depends on its neighbours: a character may span several, and some decoders drop
    the first space. So new tokens are decoded behind a few that have been given out already.
    """

    __slots__ = ("_context", "_given", "_held", "_parts", "_stop", "_tail", "_tokenizer", "stopped")

    def __init__(self, tokenizer: Tokenizer, stop: tuple[str, ...]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._context: list[int] = []
        self._held: list[int] = []
        self._given = 0  # characters of the text of context and held together
        self._tail = ""  # decoded, but perhaps the start of a stop string
        self._parts: list[str] = []
        self.stopped = False

    def __str__(self) -> str:
        return "".join(self._parts)

    def push(self, token: int, *, is_last: bool) -> str:
        """The text that `token` settles."""
        text = self._tail + self._decode(token, is_last)
        matches = [place for stop in self._stop if (place := text.find(stop)) >= 0]
        self.stopped = bool(matches)
        end = min(matches, default=len(text)) if matches or is_last else self._safe_end(text)
        self._tail = text[end:]
        self._parts.append(text[:end])
        return text[:end]

    def _safe_end(self, text: str) -> int:
        for place in range(len(text) if self._stop else 0):
            if any(stop.startswith(text[place:]) for stop in self._stop):
                return place
        return len(text)

    def _decode(self, token: int, is_last: bool) -> str:
        decode = self._tokenizer.decode
        self._held.append(token)
        text = decode(self._context + self._held)
        if is_last:
            return text[self._given :]
        new = text.rstrip(_UNFINISHED)[self._given :]
        if new and not text.endswith(_UNFINISHED):
            self._restart(self._held, unfinished=0)
        elif not new and not decode([token, token]):
            # A special token has no text, even doubled, as a leading space would have.
            self._held.pop()
        elif len(self._held) > _MAX_HELD_TOKENS:
            # In a long run of stray bytes only the last few can still become a character.
            new = text[self._given : -1]
            self._restart(self._held[-_MAX_CHARACTER_BYTES:], unfinished=1)
        else:
            self._given += len(new)
        return new

    def _restart(self, context: list[int], unfinished: int) -> None:
        self._context, self._held = context, []
        self._given = len(self._tokenizer.decode(context)) - unfinished
