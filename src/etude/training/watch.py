"""Checks that every batch was scored, that it teaches, and that its replies depend on their problems."""

from collections.abc import Sequence

from etude.runs.one_reply import LEAST_PROBLEMS, OneReplyWatch
from etude.runs.signal import SignalWatch
from etude.training.policies import Policies
from etude.training.unscored import UnscoredWatch
from etude.types import Group, Problem, Row, State


class Watch:
    def __init__(
        self, policies: Policies, bank: Sequence[Problem], held_out: Sequence[Problem], needs_rewards: bool
    ) -> None:
        self._needs_rewards, self._masks = needs_rewards, policies.config.objective.mask_truncated
        self._has_held_out = len(held_out) >= LEAST_PROBLEMS
        self._signal, self._replies = SignalWatch(policies.config.safeguards.dead_after), OneReplyWatch()
        self._unscored = UnscoredWatch(policies.panel.covering, len(bank))

    def check(self, groups: Sequence[Group], is_last: bool) -> None:
        """Raise before a batch's update if the rewards keep giving None, or have long taught nothing."""
        if self._needs_rewards:
            self._unscored.observe(groups)
            self._unscored.check(groups, is_last)
            self._signal.check(groups)

    def check_end(self, groups: Sequence[Group]) -> None:
        """Make the last step's check, when a callback ends the run after this batch."""
        if self._needs_rewards and groups:
            self._unscored.check(groups, is_last=True)

    def observe(self, groups: Sequence[Group], row: Row) -> Row:
        """Take in a batch after its update, and return what to add to its row."""
        if self._needs_rewards:
            self._signal.observe(groups, row, self._masks)
        return {} if self._has_held_out else self._replies.observe(groups)

    def state(self) -> State:
        return self._signal.state() | self._replies.state() | self._unscored.state()

    def restore(self, state: State) -> None:
        for part in (self._signal, self._replies, self._unscored):
            part.restore(state)
