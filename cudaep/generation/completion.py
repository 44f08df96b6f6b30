"""What a sequence's tokens look like to the caller."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from cudaep.errors import Error

if TYPE_CHECKING:
    from cudaep.generation.loop import Sequence
    from cudaep.generation.text import Transcript


class Reader:
    """Turns new tokens into items: ids or pieces of text, with their log-probabilities if those were asked for."""

    def __init__(self, sequence: "Sequence", transcript: "Transcript | None", as_text: bool) -> None:
        self.sequence, self._transcript, self._as_text = sequence, transcript, as_text
        self._items: list[Any] = []
        self._read = 0

    def read(self) -> list[Any]:
        """The items since the last time. A stop string finishes the sequence."""
        sequence, transcript = self.sequence, self._transcript
        items: list[Any] = []
        for logprob in sequence.logprobs[self._read :]:
            token = sequence.tokens[sequence.prompt_length + self._read]
            self._read += 1
            piece = ""
            if transcript is not None:
                piece = "" if token in sequence.settings.stop_tokens else transcript.add(token)
                if transcript.stopped:
                    sequence.finish_reason = "stop"
                elif sequence.finish_reason is not None:
                    piece += transcript.end()
            item = piece if self._as_text else token
            if sequence.settings.logprobs:
                items.append((item, logprob))
            elif item != "":
                items.append(item)
        self._items += items
        return items

    def whole(self) -> Any:
        return "".join(self._items) if self._as_text and not self.sequence.settings.logprobs else self._items


class Completion(Iterator[Any]):
    """The output for one prompt, made as it is read. It can be dropped at any point, or read on after other calls."""

    def __init__(self, reader: Reader, advance: Callable[[list["Sequence"]], None]) -> None:
        self._reader, self._advance = reader, advance
        self._sequence = reader.sequence
        self._batch = [reader.sequence]

    @property
    def tokens(self) -> list[int]:
        """The ids so far, also after an error."""
        return self._sequence.tokens[self._sequence.prompt_length :]

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return self._sequence.finish_reason

    def __next__(self) -> Any:
        while not (items := self._reader.read()):
            if self._sequence.finish_reason is not None:
                raise StopIteration
            try:
                self._advance(self._batch)
            except Error as error:
                error.produced = self._reader.whole()
                raise
        return items[0]
