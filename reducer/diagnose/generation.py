"""With --generate: let a side write a text greedily, step by step, with its own tokens and its own cache.

For a reduction, the steps of the true texts become the samples, and the cache becomes their state. Up to the token at
which two texts part, that is the same as each side writing its own, so every other step works as it does on any model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import UsageError, last_words
from ..explain.texts import Texts, find_partings
from ..job import Job
from ..model import tensors
from ..model.case import Feed
from ..model.decoder import Decoder
from ..oracle import prepare
from ..oracle.metric import Score
from ..oracle.prepare import UserModel
from ..runtime.runner import Outcome
from ..standalone.state import next_state, with_state
from .experiment import ModelSession, Truth, truth_for


@dataclass(frozen=True)
class Written:
    """This holds what one side has written from one prompt."""

    feeds: Sequence[Feed]  # of each step that was tried
    outcome: Outcome  # of each step that ended well, it keeps only the logits for the next token
    tokens: Sequence[Sequence[int]]  # the new tokens of each row of the batch


class TrueText(NamedTuple):
    """A true text is what the truth has written from one prompt of a reduction."""

    name: str
    tokens: Sequence[Sequence[int]]
    runs: range  # the samples that are its steps


def write_text(
    side: Truth, decoder: Decoder, prompt: Feed, most_tokens: int, timeout: float | None, keeps_cache: bool = False
) -> Written:
    """Let a side write until each row has its end token or `most_tokens`, or until a run fails.

    With `keeps_cache`, the feed of each step gets the cache that it ran with, so that it can run alone.
    """
    names, step = list(decoder.outputs), decoder.first_step(prompt)
    positions = {name: names.index(output) for name, output in decoder.state.items()}
    feeds, runs = [], []
    cache: Feed = {}
    texts: list[list[int]] = [[] for _ in step.tokens]
    while True:
        feed = decoder.feed(step)
        outcome = side.run([feed], timeout)
        feeds.append(with_state(feed, cache))
        if outcome.fault or not outcome.runs[0]:
            break
        if keeps_cache:  # an original's cache may have another type than its conversion's
            after = next_state(feeds[-1], outcome.runs[0], positions)
            cache = {name: _in_declared_type(array, decoder, name) for name, array in after.items()}
        runs.append(only_next_token(outcome.runs[0], decoder))
        logits = runs[-1][names.index(decoder.logits)]
        if logits.ndim != 2 or len(logits) != len(texts) or not logits.size:
            break
        for text, token in zip(texts, logits.argmax(axis=1).tolist()):
            if not (text and decoder.has_ended(np.array(text[-1]))):
                text.append(token)
        last_tokens = np.array([text[-1] for text in texts])
        if len(runs) == most_tokens or decoder.has_ended(last_tokens).all():
            break
        step = decoder.next_step(step, last_tokens)
    return Written(feeds, replace(outcome, runs=runs), texts)


def up_to_parting(own: Written, true: Written, decoder: Decoder) -> Outcome:
    """Return the steps of a side's own text in which it was fed the same tokens as the truth."""
    are_same = [np.array_equal(one[decoder.tokens], other[decoder.tokens]) for one, other in zip(own.feeds, true.feeds)]
    return replace(own.outcome, runs=own.outcome.runs[: [*are_same, False].index(False)])


def follow_text(side: ModelSession, decoder: Decoder, true: Written, timeout: float | None) -> Outcome:
    """Feed a side the tokens of the true text, whichever it would choose itself. It still carries its own cache."""
    needs_all_feeds = side.runner.side.engine.builds_for_feeds
    if needs_all_feeds or not begins_anew(true.feeds[0], decoder):
        side.forget_state()
    runs = []
    for feeds in [true.feeds] if needs_all_feeds else [[feed] for feed in true.feeds]:
        outcome = side.run(feeds, timeout)
        runs += [only_next_token(outputs, decoder) for outputs in outcome.runs]
        if outcome.fault:
            break
    return replace(outcome, runs=runs)


def _in_declared_type(array: np.ndarray, decoder: Decoder, name: str) -> np.ndarray:
    element_type = decoder.inputs[name].element_type
    return array if array.dtype == tensors.numpy_type(element_type) else tensors.convert(array, element_type)


def only_next_token(outputs: Sequence[np.ndarray], decoder: Decoder) -> list[np.ndarray]:
    """Return a run's outputs with nothing in them but the logits for the next token, since the rest is large."""
    return [
        decoder.for_next_token(array).copy() if name == decoder.logits else np.zeros(0)
        for name, array in zip(decoder.outputs, outputs)
    ]


def refuse_if_no_text(true: Written, decoder: Decoder, name: str) -> None:
    """Raise UsageError unless the truth has written a whole text, from logits that are numbers."""
    step = len(true.outcome.runs)
    if fault := true.outcome.fault:
        advice = f"use --generate {step}" if step else "check the inputs"
        raise UsageError(
            f"the reference fails at step {step} of {name} ({last_words(fault.text)}); "
            f"{advice}, or choose another --reference"
        )
    logits = [run[list(decoder.outputs).index(decoder.logits)] for run in true.outcome.runs]
    if max(map(len, true.tokens)) < step:
        raise UsageError(f"'{decoder.logits}' has the shape {list(logits[-1].shape)}, and not [batch, ..., vocabulary]")
    if any(np.isnan(one).any() for one in logits):
        raise UsageError(f"the reference's logits are NaN on {name}; give --original, or choose another --reference")


def with_all_steps(job: Job, user_model: UserModel) -> tuple[UserModel, list[TrueText]]:
    """Return the user's model with each step of each true text as a sample, and those texts."""
    decoder, options = user_model.metric.decoder, job.options
    assert decoder and options.generate
    truth, _ = truth_for(job, user_model, job.make_comparator(user_model, job.plan.required_target))
    timeout = prepare.reference_timeout(options.timeout)
    texts: list[TrueText] = []
    feeds: list[Feed] = []
    for name, prompt in zip(user_model.sample_names, user_model.feeds):
        if texts and not begins_anew(prompt, decoder):
            raise UsageError("a reduction can take several prompts only if each starts from an empty cache; give one")
        job.control.show(f"generate {name}")
        true = write_text(truth, decoder, prompt, options.generate, timeout, keeps_cache=True)
        refuse_if_no_text(true, decoder, name)
        texts.append(TrueText(name, true.tokens, range(len(feeds), len(feeds) + len(true.feeds))))
        feeds += true.feeds
    names = [f"step {step} of {text.name}" for text in texts for step in range(len(text.runs))]
    user_model = replace(user_model.with_feeds(feeds), sample_names=names)
    return prepare.record_state(user_model, job.plan, job.pool, options.timeout), texts


def compare_with_true_texts(texts: Sequence[TrueText], score: Score, decoder: Decoder) -> Texts:
    """Return where the tokens of a run through all steps part from the true ones. A failure ends that run."""
    picks = score.figures[decoder.logits].picks if score.figures else ()
    reached = [text for text in texts if text.runs.start <= len(picks)]
    partings = [find_partings(text.name, text.tokens, picks[text.runs.start : text.runs.stop]) for text in reached]
    return Texts([parting for of_prompt in partings for parting in of_prompt], decoder.language)


def begins_anew(first_feed: Feed, decoder: Decoder) -> bool:
    """Return whether this feed makes a session forget its earlier text, as an empty cache does."""
    return not decoder.state or any(not first_feed[name].size for name in decoder.state)
