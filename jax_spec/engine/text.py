"""A completion's text as its tokens arrive, cut at the first stop string."""

from collections.abc import Callable, Sequence

CONTEXT = 6  # tokens of the prompt to decode with, since a token's text depends on those before it
PARTIAL = "\ufffd"


class GrowingText:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stop, self._grace = decode, stop, min_tokens
        # Tokens already in the text, which must be whole characters; then those that wait.
        tails = (list(prompt[-size:]) for size in range(CONTEXT, CONTEXT + 4))
        self._window = next((tail for tail in tails if PARTIAL not in decode(tail)), [])
        self._done = len(self._window)

    def settle(self) -> int:
        """Bring the text up to date. Returns how much of it no later stop string can take back."""
        self._read(final=False)
        starts = range(
            max(0, len(self.text) - max(map(len, self._stop), default=0)), len(self.text)
        )
        return next(
            (i for i in starts if any(stop.startswith(self.text[i:]) for stop in self._stop)),
            len(self.text),
        )

    def extend(self, tokens: Sequence[int]) -> int:
        """Returns how many of the tokens to keep: all, unless one ends a stop string."""
        if not self._stop:  # decoding can wait until somebody looks
            self._window += tokens
            return len(tokens)
        for count, token in enumerate(tokens, 1):
            self._window.append(token)
            self._grace -= 1
            self._read(final=False)
            if self.stopped:
                return count
        return len(tokens)

    def finish(self) -> None:
        """Add any character that was left incomplete."""
        if not self.stopped:
            self._read(final=True)

    def _read(self, final: bool) -> None:
        fresh = self._decode(self._window)[len(self._decode(self._window[: self._done])) :]
        whole = fresh if final else fresh.rstrip(PARTIAL)  # the rest of a character may follow
        text = self.text + whole
        ends = (text.find(stop, max(0, len(self.text) - len(stop) + 1)) for stop in self._stop)
        if self._grace < 0 and (cuts := [end for end in ends if end >= 0]):
            self.text, self.stopped = text[: min(cuts)], True
        elif whole == fresh and fresh:
            self.text, self._window = text, self._window[self._done :]
            self._done = len(self._window)
        elif not fresh and len(self._window) > 4 * CONTEXT:  # a long run of tokens without text
            del self._window[max(self._done, 4 * CONTEXT) :]
