"""The `Limits` whose every answer comes from Redis.

Each map's and queue's own cap and order are decided by the scheduler, as ever. A ticket that passes
them is *asking* until Redis grants it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import partial
from itertools import count
from typing import Any, Literal

from .._admission.limits import ASKED, GRANT, KEY_BUSY, Answer, Correction, Limits
from .._admission.meters import Charge
from .._admission.records import ASKING, RUNNING, KeyState, Ticket
from .._base.errors import RunpoolError
from .._base.line import Line
from .._base.loops import Loop
from .._run.job import new_scheduler
from .._values.by_key import KeyRules
from .._values.pushback import Breaker
from . import _wire as wire
from ._keys import Functions, KeyLimits, SharedKey, limits_of, rules_for
from ._link import Link
from ._standby import Standby

_UNFIT = "the job can never fit the limiter's new limits, or those another process gives its key"


def _known_limits(key_state: KeyState | None) -> KeyLimits | None:
    limits = key_state.limits if isinstance(key_state, SharedKey) else None
    return limits if isinstance(limits, KeyLimits) else None


class LeaseLost(RunpoolError):
    """The job was cancelled because its process could not renew its hold on the slot."""


class RedisLimits(Limits):
    def __init__(
        self,
        link: Link,
        settings: wire.Settings,
        functions: Functions,
        breaker: Breaker | None,
        on_outage: Literal["wait", "raise"] | Standby,
        cancel_on_lease_lost: bool,
    ) -> None:
        super().__init__(settings.rate, rules_for(settings, functions))
        self._functions = functions  # the last that were given here, in force or not
        self.revocable = self.answers_later = True
        self.link, self.settings = link, settings
        self._on_outage = on_outage
        self._standby = on_outage if isinstance(on_outage, Standby) else None
        self.follows_pauses = self._standby is not None
        self._cancel_on_lease_lost = cancel_on_lease_lost
        self._closed = self._rate_spent = False
        self.version = 0  # of `settings`: when they were set, or 0 until Redis has said
        self._synced = False  # whether `version` is that of the state which Redis now has
        # Each time that a ticket asks it gets a new token, so late news finds nothing.
        self._count = count()
        self._tokens: dict[Ticket, int] = {}  # asking, granted or running
        self._tickets: dict[int, Ticket] = {}
        self._sent: set[Ticket] = set()  # those that Redis may know of
        self._start_by: dict[Ticket, float] = {}  # for grants under a rate, by the limiter's clock
        self._early: Line[int] = Line()  # the tokens of grants made in advance, soonest first
        self._corrected: dict[Ticket, Mapping[str, float]] = {}  # what they now cost
        self._pauses: dict[str, float] = {}  # by key: the ends of those asked for in an outage
        self.scheduler = new_scheduler(self, breaker)
        self.scheduler.bind()

    @property
    def asking_count(self) -> int:
        return len(self._tokens) - self.scheduler.total.active

    def continue_from(self, parents: RedisLimits) -> None:
        """In a forked child: go on as the parent would if it had lost its connection and lease.

        So it joins under the live limits, and if Redis is away, that is an outage like any other.
        """
        self.version, self._functions = parents.version, parents._functions
        self._adopt(parents.settings, new_functions=True)
        self.link.continue_from(parents.link)

    def use_functions(self, functions: Functions) -> None:
        """If one of them fails for a key in use, this raises and nothing is changed."""
        rules = KeyRules(**functions)
        for key_state in list(self.scheduler.keys.states.values()):
            if key_state.users:
                limits_of(key_state.key, rules)
        self._functions = {**self._functions, **functions}
        self._adopt(self.settings, new_functions=True)

    # What the scheduler asks

    @property
    def cap(self) -> float:
        return self.settings.concurrency

    def move_to(self, loop: Loop) -> None:
        if loop is not self.link.loop:
            raise RuntimeError(
                "a RedisLimiter belongs to the event loop that connected it: connect again here"
            )

    def cap_of(self, key_state: KeyState) -> float:
        limits = _known_limits(key_state)
        return math.inf if limits is None else limits.cap

    def open_key(self, key: Hashable) -> tuple[KeyState, float]:
        wire.key(key)
        return SharedKey(key), math.inf  # Redis applies its limits

    def check(self, ticket: Ticket) -> None:
        if (
            isinstance(key_state := ticket.key_state, SharedKey)
            and _known_limits(key_state) is None
        ):
            key_state.set_limits(limits_of(key_state.key, self.key_rules))
        super().check(ticket)

    def unfit(self, ticket: Ticket) -> ValueError | None:
        key_state = ticket.key_state
        if isinstance(key_state, SharedKey) and isinstance(key_state.limits, Exception):
            error = ValueError(f"its key's new limits could not be worked out: {key_state.limits}")
            error.__cause__ = key_state.limits
            return error
        return super().unfit(ticket)

    def take(self, ticket: Ticket, now: float) -> Answer:
        self._tokens[ticket] = token = next(self._count)
        self._tickets[token] = ticket
        if self.link.trouble is None:
            self._ask(ticket)
        elif (refusal := self._do_without(ticket)) is not None:
            del self._tokens[ticket], self._tickets[token]
            return refusal
        return ASKED

    def _ask(self, ticket: Ticket) -> None:
        self._sent.add(ticket)
        self.link.send("ask", self._describe(ticket))

    def _describe(self, ticket: Ticket) -> dict[str, Any]:
        cost, limits = self._corrected.get(ticket, ticket.cost), _known_limits(ticket.key_state)
        return wire.ticket(self._tokens[ticket], ticket, cost, limits.text if limits else "")

    def _do_without(self, ticket: Ticket) -> Exception | None:
        """During an outage: the error that `ticket` is refused with, if it is not to wait."""
        if self._closed or self._on_outage == "raise":
            return self.link.unavailable()
        if self._standby is not None:
            self.link.loop.from_task(partial(self._ask_standby, self._standby, ticket))
            return None
        return ticket.refusal()

    def _ask_standby(self, standby: Standby, ticket: Ticket) -> None:
        """This may come a pass of the loop late, when there is no longer any need."""
        if ticket in self._tokens and self.link.trouble is not None and not self._closed:
            standby.ask(ticket, self.scheduler)

    def confirm(self, ticket: Ticket, now: float) -> bool:
        if self._standby is not None and self._standby.serves(ticket):
            return True
        timing = self.link.timing
        if ticket in self._start_by:
            if (late := now - timing.to_our_clock(self._start_by[ticket])) > 0:
                timing.missed_by(late)
                return False
            timing.in_time()
            ticket.charge = Charge(None)  # which has its runner call `start`
        return now < timing.safe_until

    def start(self, ticket: Ticket, now: float) -> None:
        ticket.charge = None
        # It is dated when this arrives, which is after the first step of a block's body too.
        self.link.send("start", str(self._tokens[ticket]))

    def release(self, ticket: Ticket, now: float) -> None:
        self._give_back(ticket, "release" if ticket.state == RUNNING else "withdraw")

    def lend(self, ticket: Ticket, now: float, *, with_key: bool) -> None:
        self._give_back(ticket, "withdraw")

    def _give_back(self, ticket: Ticket, how: Literal["release", "withdraw"]) -> None:
        token, ticket.charge = self._tokens.pop(ticket), None
        self._start_by.pop(ticket, None)
        self._corrected.pop(ticket, None)
        del self._tickets[token]
        if self._standby is not None:
            self._standby.dismiss(ticket)
        if ticket in self._sent:
            self._sent.remove(ticket)
            self.link.send(how, str(token))

    def correction_for(self, ticket: Ticket) -> Correction:
        described, cost = self._describe(ticket), ticket.cost or {}

        def correct(amounts: Mapping[str, float], now: float) -> None:
            nonlocal cost
            if ticket in self._tokens:
                self._correct(ticket, amounts)
            elif self.link.trouble is None:  # Redis has forgotten it, and so can only charge more
                before = described | {"cost": wire.cost(cost)}
                self.link.send("correct", before["token"], wire.cost(amounts), before)
            cost = {**cost, **amounts}

        return correct

    def _correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if self._standby is not None:
            self._standby.correct(ticket, amounts)
        if ticket in self._sent:
            before = self._describe(ticket)
            self.link.send("correct", before["token"], wire.cost(amounts), before)
        self._corrected[ticket] = {**self._corrected.get(ticket, ticket.cost or {}), **amounts}

    def pause(self, seconds: float, key_state: KeyState | None, now: float) -> None:
        key = None if key_state is None else key_state.key
        if self._standby is not None:  # an outage may begin before the pause ends
            self._standby.pause(seconds, key)
        if self.link.trouble is None:
            self.link.send("pause", wire.key(key), seconds)
        else:
            until = now + seconds
            self._pauses[wire.key(key)] = max(self._pauses.get(wire.key(key), until), until)

    def resume(self, key_state: KeyState | None = None) -> None:
        raise NotImplementedError  # it is a request to Redis, whose news the standby follows

    def rate_opens_at(self, cost: Mapping[str, float] | None, now: float) -> float:
        return math.inf if self._rate_spent else now

    def rate_was_spent(self, now: float) -> bool:
        return self._rate_spent

    # What the link reports

    def declare(self) -> list[dict[str, Any]]:
        self._synced, self._sent, self._early = False, set(self._tokens), Line()
        while self._pauses:
            key, until = self._pauses.popitem()
            self.link.send("pause", key, until - self.scheduler.clock.now())
        if self._standby is not None:
            self._standby.dismiss_waiting()
        return [self._describe(ticket) for ticket in self._tokens]

    def hear(self, news: dict[str, Any]) -> None:
        self._rate_spent = news.get("limited", False)
        if "limits" in news and (news["version"] >= self.version or not self._synced):
            self.version, self._synced = news["version"], True
            if news["limits"] != self.settings.text:
                self._adopt(wire.Settings.loads(news["limits"]))
        if self._standby is not None:
            self._standby.forget_past_pauses()
        answers: list[tuple[Ticket, Answer]] = []
        must_wait: list[Ticket] = []
        for what, token, *times in news["events"]:
            ticket = self._tickets.get(int(token))
            if ticket is None or ticket.state != ASKING:
                continue
            if what == "ask again":
                self._ask(ticket)
            elif what == "granted":
                self._start_by.pop(ticket, None)
                delay = 0
                if times:
                    delay, self._start_by[ticket] = times
                if delay > 0 or (times and self._early.size):
                    due = self.link.remind(self.link.loop.time() + delay)
                    self._early.push(due, next(self._count), int(token))
                else:
                    answers.append((ticket, GRANT))
            elif what == "parked":
                answers.append((ticket, KEY_BUSY))
            elif what == "must wait":
                must_wait.append(ticket)
            else:
                answers.append((ticket, self.unfit(ticket) or ValueError(_UNFIT)))
        self.scheduler.answer(answers)
        if must_wait:  # only now, since those grants may have made room to wait
            refusals = {each: each.refusal() for each in must_wait if each.state == ASKING}
            self.scheduler.answer((t, error) for t, error in refusals.items() if error is not None)

    def hear_pauses(self, pauses: dict[str, float], complete: bool) -> None:
        if self._standby is not None and not self._closed:
            self._standby.follow(pauses, complete)

    def start_due(self, now: float) -> float:
        due: list[tuple[Ticket, Answer]] = []
        while (entry := self._early.first()) is not None and entry[0] <= now:
            if (ticket := self._tickets.get(self._early.pop())) is not None:
                due.append((ticket, GRANT))
        if due:
            self.scheduler.answer(due)
        return math.inf if (entry := self._early.first()) is None else float(entry[0])

    def _adopt(self, settings: wire.Settings, new_functions: bool = False) -> None:
        def change(now: float) -> None:
            self.settings = settings
            self.describe(settings.rate, rules)
            for key_state, limits in found.items():
                key_state.set_limits(limits)
                if isinstance(limits, KeyLimits) and limits.text and self.link.trouble is None:
                    self.link.send("key_limits", wire.key(key_state.key), limits.text)

        rules, before = rules_for(settings, self._functions), self.key_rules
        same = (rules.per_key, rules.per_key_rate) == (before.per_key, before.per_key_rate)
        # The user's functions are called here, before the scheduler is in the middle of a change.
        found: dict[SharedKey, KeyLimits | Exception | None] = {}
        for key_state in (
            [] if same and not new_functions else [*self.scheduler.keys.states.values()]
        ):
            assert isinstance(key_state, SharedKey)
            try:
                found[key_state] = limits_of(key_state.key, rules) if key_state.users else None
            except Exception as error:
                found[key_state] = error
        self.scheduler.controls.change_limits(change, afresh=True)

    def outage(self) -> None:
        refusals = {t: self._do_without(t) for t in self._tokens if t.state == ASKING}
        self.scheduler.answer((t, error) for t, error in refusals.items() if error is not None)

    def lease_lost(self, why: str = "Redis could not be reached to renew its lease") -> None:
        left = max(self.link.timing.lease_ends - self.link.loop.time(), 0)
        for ticket in self.scheduler.holders if self._cancel_on_lease_lost else ():
            if self._is_capped(ticket) and not (self._standby and self._standby.serves(ticket)):
                lost = LeaseLost(f"the job lost its slot in {self.link.name!r}: {why}")
                ticket.interrupt(lost, within=left)
        self.scheduler.controls.change_limits(
            lambda _: None, afresh=True
        )  # grants not yet begun are void

    def _is_capped(self, ticket: Ticket) -> bool:
        if self.cap < math.inf or ticket.key_state is None:
            return self.cap < math.inf
        limits = _known_limits(ticket.key_state)
        return self.settings.per_key != math.inf if limits is None else limits.cap < math.inf

    def close(self) -> None:
        self._closed = True
        self.link.close()
        if self._standby is not None:
            self._standby.close()
        self.lease_lost("the limiter's 'with' block ended")
        self.outage()
