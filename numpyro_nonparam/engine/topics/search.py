# SPDX-License-Identifier: Apache-2.0
"""The search for a corpus's topics: when to pass, when to move, when to stop."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.progress import LISTING_ODDS, Progress, Stopping
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.engine.topics.moves import FEW, Removal, Removals, remove, split
from numpyro_nonparam.engine.topics.passes import Corpus, State
from numpyro_nonparam.ops import distributed

MOST_TOPICS = 1000
"""Where growth stops if nothing else stops it."""

# Real text rewards ever smaller topics, by ever less. So each of K topics must be worth this
# many nats times K times the 3/4 power of the number of tokens.
_RESOLUTION = 7e-5
# Until the topics differ, the counts say only that the concentration and smoothing are infinite.
_WARM_PASSES, _PARTING_PASSES = 6, 20
_CLOSE_PASSES = 20
# A removal that costs up to this many times the price is worth a refit.
_NEAR = 5
_UNPRUNED = -1
# What counts as no gain for a token, in tolerances: with few topics, and with more.
_SLACK_FEW, _SLACK_MANY = 30, 800


class Stage(NamedTuple):
    """All that the search knows between rounds, as a tree of arrays."""

    state: State
    splits: int
    """How many topics the next round splits. With none they are over; with -1, yet to begin."""
    binds: bool = False
    """Whether the cap has removed a topic that was worth keeping."""


class Search:
    """
    Rounds of splitting topics, refitting and removing those that are not worth their price.

    :param cap: the most topics to keep.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        corpus: Corpus,
        stopping: Stopping,
        cap: int = MOST_TOPICS,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.rng, self.corpus, self.cap, self.progress = rng, corpus, cap, Progress(stopping)
        self.checkpoint = checkpoint or Checkpoint()

    @serial_blas()
    def run(self, start: int | None = None) -> Stage:
        """:param start: the number of random topics to begin with."""
        stage, progress = self._load() or self.begin(start), self.progress
        while True:
            self._save(stage)
            if progress.converged or progress.exhausted:
                return stage
            stage = {_UNPRUNED: self.thin, 0: self.finish}.get(stage.splits, self.round)(stage)

    def _save(self, stage: Stage) -> None:
        state, progress = stage.state, self.progress
        if self.checkpoint.is_shared:
            state = state._replace(documents=np.hstack(distributed.gather(state.documents)))
        self.checkpoint.save((state, *stage[1:], np.array(progress.bounds), progress.converged))

    def _load(self) -> Stage | None:
        if (saved := self.checkpoint.load()) is None:
            return None
        arrays, splits, binds, bounds, converged = saved
        self.progress.bounds, self.progress.converged = bounds.tolist(), bool(converged)
        state, first = State(*arrays), self.corpus.place.documents
        own = state.documents[:, first : first + self.corpus.num_documents]
        return Stage(state._replace(documents=own), int(splits), bool(binds))

    def price(self, size: int) -> float:
        """What removing one of ``size`` topics must cost, for it to be kept."""
        tokens = self.corpus.tokens
        # The floors are the score's own noise, and odds of 100 to 1.
        return max(_RESOLUTION * size * tokens**0.75, math.sqrt(tokens) / 4, LISTING_ODDS)

    def begin(self, size: int | None) -> Stage:
        corpus = self.corpus
        # With nearly a topic for each word, the fit would settle on topics of one word.
        most = min(250, self.cap + 4, 1 + corpus.num_words // 2)
        state = corpus.random_state(self.rng, size or min(int(corpus.tokens**0.5 / 3) + 8, most))
        return Stage(self._passes(self._passes(state, _WARM_PASSES, False), 8), _UNPRUNED)

    def thin(self, stage: Stage) -> Stage:
        state = self._prune(stage.state)[0]
        return Stage(state, state.size if state.size <= 2 * FEW else state.size // 2)

    def round(self, stage: Stage) -> Stage:
        old = stage.state
        new, binds = self._prune(self._split(old, stage.splits))
        # Removals leave a state unsettled, which looks like a trace of the splits and earns another
        # round. That is wanted only where documents look alike, as they do under fused topics.
        is_clear = old.concentration <= self.corpus.earlier.concentration
        if is_clear and new.size == old.size <= FEW and new.score < old.score:
            new = self._passes(new, 2)
        growth, gain = new.size - old.size, new.score - old.score
        # After a large gain, what the earlier topics said of the cap no longer counts.
        is_leap = gain > 3 * self.price(new.size)
        binds |= stage.binds and not is_leap
        if old.size > FEW:
            is_steady = gain < 0 or growth <= old.size // 30
            splits = 0 if is_steady else min(2 * growth + new.size // 8, new.size)
        elif is_leap or (gain > 0 and growth > 0):
            splits = new.size
        elif growth == 0 and abs(gain) < self.price(new.size) / 4:
            splits = 0  # every split was undone, and left no trace
        else:
            splits = stage.splits // 3  # fewer at once disturb the other topics less
        return Stage(new if gain > 0 else old, splits, binds)

    def finish(self, stage: Stage) -> Stage:
        """Pass until the score is still, and then check a smaller model's topics again."""
        old, progress = stage.state, self.progress
        # Passes write in place, and the checkpoint holds the old arrays.
        state, binds = self._passes(old.copy(), 1, most=progress.stopping.max_steps), False
        if state.size <= 2 * FEW:
            state, binds = self._prune(state)
        progress.converged = old.size - state.size <= old.size // 20 and not progress.exhausted
        return Stage(state, 0, stage.binds or binds)

    def _split(self, state: State, most: int) -> State:
        state = split(self.rng, self.corpus, state, most)
        sharp = self.corpus.sharpened(state)
        if state.concentration > 2 * sharp.concentration or state.smoothing > sharp.smoothing:
            state = self._passes(sharp, _PARTING_PASSES, False)
        return self._passes(state, 5)

    def _passes(
        self, state: State, least: int, learn: bool = True, most: int | None = None
    ) -> State:
        """Make ``least`` passes, and then more while they gain, up to ``most``."""
        is_few, progress = state.size <= FEW, self.progress
        slack = (_SLACK_FEW if is_few else _SLACK_MANY) * progress.stopping.tolerance
        for step in range(most or least * (6 if learn and is_few else 1)):
            before, state = state.score, self.corpus.sweep(state, learn)
            progress.record(state.score, state.size)
            is_still = step + 1 >= least and state.score - before < slack * self.corpus.tokens
            if is_still or progress.exhausted:
                break
        return state

    def _prune(self, state: State) -> tuple[State, bool]:
        """Remove topics that are not worth their price, then any beyond the cap, if it binds."""
        binds = False
        while state.size > max(self.corpus.kept, 1):
            moves = Removals(self.corpus, state).compatible()
            chosen = [m for i, m in enumerate(moves) if m.gain > -self.price(state.size - i)]
            if not chosen and (smaller := self._try(state, moves)):
                state = smaller
                continue
            if not chosen and state.size <= self.cap:
                break
            if not chosen:
                chosen, binds = moves[: state.size - self.cap], True
            state = remove(state, chosen)  # the larger arrays are freed before the passes
            # While many go at once, those that are left need not be fitted closely.
            state = self._passes(state, 2, most=2 if len(chosen) >= 8 else 0)
            # A large topic takes in its copies one at a time, so after one there may be more.
            is_last = len(chosen) < state.size // 8 and chosen[0].gain < 3 * self.price(state.size)
            if FEW < state.size <= self.cap and is_last:
                break
        return state, binds

    def _try(self, state: State, moves: list[Removal]) -> State | None:
        """
        The state after a few near misses and a refit, if its score is no worse. Two copies of a
        topic each fit the noise in their own documents, which makes their merge look dear.
        """
        price, is_few = self.price(state.size), state.size <= FEW
        near = [move for move in moves if move.gain > -_NEAR * price]
        if not near or len(near) > max(state.size, FEW) // 8:
            return None
        for batch in [near, near[:1]][: len(near)]:
            trial = self._passes(remove(state, batch), 2)
            if is_few and abs(trial.score - state.score) < price:
                # A close call may only show which had more passes. Spare topics lose by far more.
                state, trial = (self._passes(own, _CLOSE_PASSES) for own in (state.copy(), trial))
            if trial.score > state.score - (max(price / 8, LISTING_ODDS) if is_few else price):
                return trial
        return None
