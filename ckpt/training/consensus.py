"""Makes the ranks agree on a step at which to save, without a collective in every step."""

import atexit
import threading
from contextlib import suppress
from typing import NamedTuple

from ckpt.storage.save_interval import SaveKind
from ckpt.training.collectives import CollectiveError, SignedMessages, Tier

_FAN_IN = 128  # the most proposals that one rank reads at once
_CLOSE_SECONDS = 5


class _Proposal(NamedTuple):
    """A step, counted in calls of `after_step`, and what to do there."""

    step: int
    kind: SaveKind

    def encode(self) -> bytes:
        return f"{self.step} {self.kind.value}".encode()

    @classmethod
    def decode(cls, text: bytes) -> "_Proposal":
        step, kind = map(int, text.split())
        return cls(step, SaveKind(kind))


_CLOSED = _Proposal(-1, SaveKind.NOTHING)  # decides the last vote, since a rank has left


def vote_seconds(voters: int) -> float:
    """Return a time within which a vote is all but surely decided, for a top tier of that size."""
    return max(0.15, voters / 2000) if voters > 1 else 0


class SaveStepConsensus:
    """Runs one rank's part in the votes on when to save.

    A rank that wants a save opens a vote in the store. Every rank then proposes the earliest step
    at which it can still stop, and does not pass that step until all have. The latest step wins.
    A thread makes the proposal, so a rank that is blocked in a collective holds nobody up. Between
    votes that thread is blocked in the store, and sends nothing.

    A save that is in no hurry is opened for a few steps ahead, and all follow that. The vote is
    then decided before anyone gets there, and nobody waits.

    The connections in `tiers` are for that thread alone. The main thread has `top`, to the top
    tier's store, and `node`, to the store of this rank's node if it has one.
    """

    def __init__(
        self, tiers: list[Tier], top: SignedMessages, node: SignedMessages | None = None
    ) -> None:
        self._tiers, self._top, self._node = tiers, top, node
        self._is_alone = tiers[0].is_top and tiers[0].size == 1
        self._changed = threading.Condition()
        self._vote = 0
        self._earliest = 1  # counted in calls of after_step, which a restore does not wind back
        self._wants_exit = self._is_closed = False
        self._proposal: _Proposal | None = None
        self._decision: _Proposal | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="resurge-consensus", daemon=True)
        if not self._is_alone:
            self._thread.start()
            atexit.register(self.close)  # Python's shutdown aborts a thread in torch's C++

    def after_step(self, wanted: SaveKind, lead: int = 0) -> SaveKind:
        """Return what all ranks do now. Every rank must call it after every step."""
        with self._changed:
            step, self._wants_exit = self._earliest, wanted is SaveKind.EXIT
            if wanted and self._proposal is None:
                self._proposal = _Proposal(step + lead, wanted)
                if self._is_alone:
                    self._decision = self._proposal
                elif self._decision is None:
                    self._top.put(f"{self._vote}/open", self._proposal.encode())
            agreed = SaveKind.NOTHING
            if self._proposal is not None and step >= self._proposal.step:
                while self._decision is None:
                    if self._error:
                        raise self._error
                    self._changed.wait()
                if step >= self._decision.step and self._decision != _CLOSED:
                    agreed = self._decision.kind
                    self._vote += 1
                    self._proposal = self._decision = None
                    self._changed.notify_all()
            self._earliest = step + 1
            return agreed

    def close(self) -> None:
        """Stop voting, and release the ranks that wait for this one. A decision made holds."""
        atexit.unregister(self.close)
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
            vote, has_ended = self._vote, self._decision == _CLOSED
            self._changed.notify_all()
        if was_closed or not self._thread.is_alive():
            return
        with suppress(RuntimeError):  # the store is gone, and the thread with it
            while not has_ended:
                decision = self._top.put_if_absent(f"{vote}/decision", _CLOSED.encode())
                self._top.put_if_absent(f"{vote}/open", _CLOSED.encode())
                if self._node:
                    self._node.put_if_absent(f"{vote}/maximum", _CLOSED.encode())
                vote, has_ended = vote + 1, decision == _CLOSED.encode()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            vote = 0
            while self._take_part(vote):
                vote += 1
        except (RuntimeError, CollectiveError) as error:  # the store is gone, or was altered
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _take_part(self, vote: int) -> bool:
        """Wait for a vote, and see it through. Return whether there can be another."""
        opened = self._receive(f"{vote}/open")
        with self._changed:
            if self._proposal is None:
                kind = SaveKind.EXIT if self._wants_exit else SaveKind.NOTHING
                self._proposal = _Proposal(max(self._earliest, opened.step), kind)
            proposal = _CLOSED if self._is_closed or opened == _CLOSED else self._proposal
        written = []
        for tier in self._tiers:
            if proposal == _CLOSED:
                break
            written += [(tier, name) for name in _contribute(tier, vote, proposal)]
            if tier is not self._tiers[-1]:
                proposal = _Proposal.decode(tier.messages.wait_for(f"{vote}/maximum"))
        decision = self._receive(f"{vote}/decision")
        with self._changed:
            self._decision = decision
            self._changed.notify_all()
        if decision == _CLOSED:
            return False
        for tier, name in written:
            tier.messages.store.delete_key(name)
        with self._changed:
            self._changed.wait_for(lambda: self._vote > vote or self._is_closed)
        return True  # if this rank has closed, the others on its node must still hear of that

    def _receive(self, name: str) -> _Proposal:
        """Wait for a message from above, and pass it on to the ranks that this one speaks for."""
        *led, highest = self._tiers
        message = highest.messages.wait_for(name)
        for tier in led:
            tier.messages.put(name, message)
        return _Proposal.decode(message)


def _contribute(tier: Tier, vote: int, proposal: _Proposal) -> list[str]:
    """Add a proposal to the tier's tree, and return the keys that this rank deletes afterwards.

    The last to arrive in each group carries the group's maximum up, and at the very top decides.
    """
    messages, index, count, is_top = tier
    level, written = 0, []
    while count > 1:
        group, prefix = index // _FAN_IN, f"{vote}/{level}"
        members = range(group * _FAN_IN, min((group + 1) * _FAN_IN, count))
        messages.put(f"{prefix}/{index}", proposal.encode())
        written.append(f"{prefix}/{index}")
        if messages.store.add(counter := f"{prefix}/count/{group}", 1) != len(members):
            return written
        written.append(counter)
        texts = messages.get_all([f"{prefix}/{member}" for member in members])
        steps, kinds = zip(*map(_Proposal.decode, texts), strict=True)
        proposal = _Proposal(max(steps), max(kinds))
        level, index, count = level + 1, group, -(-count // _FAN_IN)
    messages.put_if_absent(f"{vote}/{'decision' if is_top else 'maximum'}", proposal.encode())
    # Every member has taken part in this vote, and so is done with the last.
    return written + [f"{vote - 1}/{name}" for name in ("open", "maximum", "decision") if vote]
