"""Recognize a decoder's inputs, and make its feeds: the first from a prompt, and each later one from the last token.

The names are those of optimum, transformers.js and onnxruntime-genai. An input with any other name keeps the value
that the user's sample gives it. A decoder without a cache is fed its whole text in each step.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError
from . import tensors
from .case import Feed
from .inputs import NamedSample, Port, Ports
from .language import Language

QUOTED_CHARACTERS = 40
ENCODER_STATES = "encoder_hidden_states"
NAME_OF_LENGTH = re.compile(r"seq|len|past|total|time", re.IGNORECASE)
NAME_OF_CACHE = re.compile(r"past|cache", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    """A step holds the text so far, in each row of a batch."""

    tokens: np.ndarray  # those that this step feeds
    mask: np.ndarray  # for all tokens, including those in the cache
    positions: np.ndarray  # of the tokens that this step feeds
    fixed: Feed  # the user's other inputs


@dataclass(frozen=True)
class Decoder:
    """A decoder holds the ports of a model that writes text, under the user's names."""

    inputs: Ports
    outputs: Ports
    state: Mapping[str, str]
    language: Language

    @property
    def _prefix(self) -> str:
        """In a model that holds its encoder too, the plain names are the encoder's."""
        return "decoder_" if "decoder_input_ids" in self.inputs else ""

    @property
    def tokens(self) -> str:
        """The name of the input that takes the tokens."""
        if f"{self._prefix}input_ids" not in self.inputs:
            names = ", ".join(list(self.inputs)[:4])
            raise UsageError(f"tokens go into an input named input_ids, and the model has none; its inputs are {names}")
        return f"{self._prefix}input_ids"

    @property
    def _mask(self) -> str:
        return "decoder_attention_mask" if self._prefix or "decoder_attention_mask" in self.inputs else "attention_mask"

    @property
    def logits(self) -> str:
        """The name of the output that scores the next token."""
        named = [name for name in self.outputs if "logits" in name.lower()]
        if not named:
            names = ", ".join(list(self.outputs)[:4])
            raise UsageError(
                f"--generate needs an output named logits, and the model has none; its outputs are {names}"
            )
        return min(named, key=len)

    @staticmethod
    def for_next_token(logits: np.ndarray) -> np.ndarray:
        """Return the logits of each row's last position, with the shape [batch, vocabulary]."""
        return logits[:, -1] if logits.ndim == 3 and logits.shape[1] else np.atleast_2d(logits)

    def has_ended(self, tokens: np.ndarray) -> np.ndarray:
        return np.isin(tokens, self.language.end_tokens)

    def unfinished_rows(self, feed: Feed) -> np.ndarray:
        """Return which rows of a step are still being written. A finished row is fed its end token again and again.

        No step follows once all rows have ended. So where all seem so, this is a prompt that starts with that token.
        """
        is_finished = self.has_ended(feed[self.tokens][:, -1])
        return ~is_finished | is_finished.all()

    def with_prompts(
        self, samples: Iterator[NamedSample], prompts: Sequence[str], is_continued: bool
    ) -> Iterator[NamedSample]:
        """Yield each sample once for each prompt, with that prompt's tokens."""
        for sample in samples:
            if self.tokens in sample.arrays:
                raise UsageError(f"both --prompt and {sample.name} give '{self.tokens}'; leave one out")
            for number, prompt in enumerate(prompts, 1):
                tokens = self.language.encode(prompt, is_continued)
                if not tokens:
                    raise UsageError("a --prompt is empty; give some text")
                name = f"prompt {number} ({textwrap.shorten(prompt, QUOTED_CHARACTERS, placeholder='...')!r})" + (
                    f" with {sample.name}" if sample.name else ""
                )
                yield NamedSample(name, {**sample.arrays, self.tokens: np.array([tokens])})

    def first_step(self, sample: Feed) -> Step:
        """Return the first step for a sample, which needs only its tokens and any input that we do not know."""
        if self.tokens not in sample:
            raise UsageError(f"the inputs lack '{self.tokens}'; add it to --inputs, or give --prompt")
        tokens = sample[self.tokens]
        if tokens.ndim != 2 or not tokens.size:
            raise UsageError(f"'{self.tokens}' needs the shape [batch, tokens], and has {list(tokens.shape)}")
        if self._mask in sample:
            mask = sample[self._mask]
        else:
            mask = np.ones((len(tokens), self._count_cached(sample) + tokens.shape[1]), np.int64)
        if mask.ndim != 2 or len(mask) != len(tokens) or mask.shape[1] < tokens.shape[1]:
            raise UsageError(f"'{self._mask}' has the shape {list(mask.shape)}, which does not fit '{self.tokens}'")
        if np.any(sample.get("token_type_ids", 0)):
            raise UsageError("we can continue 'token_type_ids' only if they are all 0; leave them out")
        counted = np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0)[:, -tokens.shape[1] :]
        step = Step(tokens, mask, sample.get("position_ids", counted), {})
        driven = self._driven_inputs(step)
        fixed = {name: array for name, array in sample.items() if name not in driven}
        for name, port in self.inputs.items():
            if port.required and name not in driven and name not in fixed:
                fixed[name] = self._make_input(port, len(tokens), sample)
        return Step(step.tokens, step.mask, step.positions, fixed)

    def next_step(self, last: Step, tokens: np.ndarray) -> Step:
        """Return the step that follows once each row has chosen its token."""
        if not last.mask[:, -1].all():
            raise UsageError(f"'{self._mask}' ends in padding, so no text can follow; pad the prompts on the left")
        mask = np.concatenate([last.mask, np.ones_like(last.mask[:, :1])], axis=1)
        new, positions = tokens[:, None], last.positions[..., -1:] + 1
        if not self.state:
            new, positions = np.concatenate([last.tokens, new], 1), np.concatenate([last.positions, positions], -1)
        fixed = {name: array for name, array in last.fixed.items() if name not in self.state}
        return Step(new, mask, positions, fixed)

    def feed(self, step: Step) -> Feed:
        """Return the feed of a step. After the first, it has no cache, since each side carries its own."""
        feed = {**step.fixed, **self._driven_inputs(step)}
        for name, array in feed.items():
            if not self.inputs[name].accepts(array.shape):
                raise UsageError(
                    f"{self.inputs[name]}, but this text needs the shape {list(array.shape)}; "
                    "export the model with open sizes, or give each step as a sample, with --state"
                )
        return {name: feed[name] for name in self.inputs if name in feed}

    def _driven_inputs(self, step: Step) -> Feed:
        """Return the inputs that follow from the text so far, in their declared types."""
        total, new = step.mask.shape[1], step.tokens.shape[1]
        values = {
            self.tokens: step.tokens,
            self._mask: step.mask,
            "position_ids": step.positions,
            "cache_position": np.arange(total - new, total),
            "past_sequence_length": np.array(total - new),
            "use_cache_branch": np.array(total > new),
            "num_logits_to_keep": np.array(1),
            "logits_to_keep": np.array(1),
            "token_type_ids": np.zeros_like(step.tokens),
        }
        return {name: _fit(array, self.inputs[name]) for name, array in values.items() if name in self.inputs}

    def _count_cached(self, sample: Feed) -> int:
        """Return how many tokens the cache of the user's sample holds, if it has one."""
        for name in self.state if np.all(sample.get("use_cache_branch", True)) else ():
            if name in sample and "encoder" not in name and (axes := _length_axes(self.inputs[name])):
                return sample[name].shape[axes[0]]
        return 0

    def _make_input(self, port: Port, batch: int, sample: Feed) -> np.ndarray:
        """Return an empty cache or an encoder's mask. Raise UsageError for any other input that the sample lacks."""
        source = {"encoder_attention_mask": ENCODER_STATES, "attention_mask": "input_ids"}.get(port.name, "")
        if source in sample:
            return _fit(np.ones(sample[source].shape[:2]), port)
        if port.name in self.state:
            return _fit(np.zeros(self._shape_of_empty_cache(port, batch)), port)
        if source or port.name == ENCODER_STATES:
            raise UsageError(f"the inputs lack '{source or port.name}'; run the encoder, and give that with --inputs")
        if NAME_OF_CACHE.search(port.name):
            raise UsageError(
                f"no output was found that feeds the cache '{port.name}'; "
                "name it with --state OUTPUT=INPUT, or use the merged decoder"
            )
        raise UsageError(f"we do not know how to feed '{port.name}'; give it with --inputs, and it keeps that value")

    def _shape_of_empty_cache(self, port: Port, batch: int) -> list[int]:
        """Return the declared shape with a length of 0. Other open sizes come from the model's settings."""
        size, dims, lengths = self.language.size, port.dims or [], _length_axes(port)
        heads = size("num_key_value_heads", "num_attention_heads", "n_head")
        width, all_heads = size("hidden_size", "d_model", "n_embd"), size("num_attention_heads", "n_head")
        head_size = size("head_size", "head_dim") or (width and all_heads and width // all_heads)

        def size_of(axis: int, dim: int | str | None) -> int | None:
            if isinstance(dim, int):
                return dim
            if axis in lengths:
                return 0
            if _is_batch(axis, dim):  # Bloom has the batch and the heads in one axis
                return heads and batch * heads if "head" in str(dim) else batch
            return head_size if axis == len(dims) - 1 else heads

        shape = [size_of(axis, dim) for axis, dim in enumerate(dims)]
        if port.dims is None or None in shape:
            raise UsageError(f"the shape of an empty cache is unclear, since {port}; give each cache with --inputs")
        return [size or 0 for size in shape]


def _is_batch(axis: int, dim: int | str | None) -> bool:
    return "batch" in str(dim).lower() or (axis == 0 and not NAME_OF_LENGTH.search(str(dim or "")))


def _length_axes(cache: Port) -> list[int]:
    """Return the axes along which a cache grows. Without a telling name, that is the one before the last."""
    dims = cache.dims or []
    open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and not _is_batch(axis, dim)]
    named = [axis for axis in open_axes if NAME_OF_LENGTH.search(str(dims[axis] or ""))]
    if len(named) == 1 or len(open_axes) <= 1:
        return named or open_axes
    return [axis for axis in open_axes if axis == len(dims) - 2]


def _fit(array: np.ndarray, port: Port) -> np.ndarray:
    """Return the array in the port's type, with any leading axes of fixed size that the port has and it lacks."""
    dims = port.dims or []
    leading = [dim for dim in dims[: max(len(dims) - array.ndim, 0)] if isinstance(dim, int)]
    return tensors.convert(np.broadcast_to(array, [*leading, *array.shape]), port.element_type)
