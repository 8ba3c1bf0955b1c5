"""What docs/outages.md allows a batch to do, judged by its calls and outcomes alone.

This is written from that page, and knows nothing of the code. Each check quotes what it holds to.
"""

import math
from functools import partial
from itertools import pairwise

from simulated_outages import ATTEMPTS

GIVE_UP, FAILURES, SHARE, LONGEST_GAP = 300, 10, 30, 10


def breaches(ending):
    """Each way in which the batch has broken the rule, in words."""
    if len(ending.settled) != ending.shape["items"]:
        yield "an item has no outcome"
    story = Story(ending)
    for item, (when, error) in ending.settled.items():
        if error is not None and item not in story.bad and not story.may_fail(item, when):
            yield f"good item {item} failed at {when} with {error!r}"
    for begins, ends in pairwise(story.progress):
        if ends - begins > (most := story.longest_wait(begins, ends)):
            yield f"nothing happened from {begins} to {ends}, which is over {most} s"


def wait_for(shares):
    """ "30 s each, 30 s at least and five minutes at most"."""
    return min(max(shares, 1) * SHARE, GIVE_UP)


class Story:
    def __init__(self, ending):
        self.ending, self.shape, self.keys = ending, ending.shape, ending.keys
        self.calls = ending.calls
        # A call that has a bad item in it fails for all of its items.
        spoilt = [call for call in self.calls if not ending.bad.isdisjoint(call.items)]
        self.bad = ending.bad.union(*(call.items for call in spoilt))
        served = [call.ended for call in self.calls if call.served]
        self.progress = sorted({0, *served, *(when for when, _ in ending.settled.values())})
        self.views = {}
        self.surely_suspect_from = {}
        for number, call in enumerate(self.calls):
            for item in () if call.served else call.items:
                if (when := self.counts_at(item, number)) is not None:
                    self.surely_suspect_from.setdefault(item, when)

    def is_order_unknown(self, one, other):
        """On trio, the calls that are sent in one instant arrive in any order."""
        return self.shape["backend"] == "trio" and one.began == other.began

    def counts_at(self, item, failed):
        """When a later call is served, unless the job is "sent again before" that."""
        later = self.calls[failed + 1 :]
        sent_again = next((call.began for call in later if item in call.items), math.inf)
        later = [call for call in later if not self.is_order_unknown(self.calls[failed], call)]
        own = (call for call in later if self.keys[call.items[0]] == self.keys[item])
        served = (call.ended for call in own if call.served and call.ended <= sent_again)
        return min(served, default=None)

    def at(self, when):
        if when not in self.views:
            self.views[when] = View(self, when)
        return self.views[when]

    def may_fail(self, item, when):
        view, key = self.at(when), self.keys[item]
        calls = view.calls_of.get(item, [])
        if calls and not self.shape["has_retry"]:  # "Any other job fails at once"
            return len(calls) == 1
        if view.counted(item) >= ATTEMPTS:  # "counts only if a call sent after it is served"
            return True
        if item in view.suspects and len(calls) >= ATTEMPTS and view.only_suspects_wait(key):
            return True  # "When only suspects are left to send, they have just their Retry"
        # "After giving up, new jobs get Rejected", until a probe is served.
        endings = {at for at, error in self.ending.settled.values() if error and at <= when}
        earlier = (at for at in sorted(endings, reverse=True) if at >= view.last_served(key))
        return any(self.at(at).has_wait_run_out(key) for at in earlier)

    def is_buffer_full(self, left):
        """A stream reads only so far beyond the first item that has no outcome."""
        buffer = self.shape["buffer"] if self.shape["input"] == "stream" else None
        items = self.shape["items"]
        return buffer is not None and items - min(left, default=items) >= buffer

    def longest_wait(self, begins, ends):
        view, shape = self.at(begins), self.shape
        suspects = {item for item, when in self.surely_suspect_from.items() if when <= begins}
        left = [item for item, (when, _) in self.ending.settled.items() if when > begins]
        wait = wait_for(len([item for item in left if item not in suspects]))
        is_input_left = len(left) > len(view.calls_of.keys() & left)
        if is_input_left or self.is_buffer_full(left):  # "has not read its input to the end"
            wait = GIVE_UP if shape["items"] > 1 else wait
        if shape["limit"] != "breaker":
            # It "waits for twice the longest silence", and "may space calls by a minute".
            sent = [call for call in self.calls if begins <= call.began <= ends]
            wait = GIVE_UP + 60 * (1 + len(sent) * bool(self.bad))
        if shape["keys"] != "none":  # "a minute more", or with probes that wait for slots, more
            is_slow = shape["failing"] * shape["key_count"] / shape["most"] > LONGEST_GAP
            wait += GIVE_UP if is_slow else 60
        # "Until the breaker opens, new jobs go at once", but only so many at a time.
        wait += FAILURES // shape["most"] * shape["failing"]
        # The wait begins with the first probe, and goes on until the last has ended.
        return wait + 2 * LONGEST_GAP + 4 * max(shape["failing"], 1.5 * shape["reply"])


class View:
    """How things stand at one moment."""

    def __init__(self, story, when):
        self.story, self.when, self.keys = story, when, story.keys
        self.calls = [call for call in story.calls if call.began <= when]
        self.calls_of, self.newest_served = {}, {}
        for number, call in enumerate(self.calls):
            for item in call.items:
                self.calls_of.setdefault(item, []).append(number)
            if call.served and call.ended <= when:
                self.newest_served[self.keys[call.items[0]]] = self.newest_served[None] = number
        overtaken = {item for item in self.calls_of if self.counted(item)}
        earlier = story.ending.earlier
        last = max((n for n, call in enumerate(earlier) if call.served), default=0)
        before = {item for call in earlier[:last] if not call.served for item in call.items}
        self.suspects = overtaken | before  # "an item that was one in an earlier run"

    def counted(self, item):
        if (newest := self.newest_served.get(self.keys[item])) is None:
            return 0
        failed = (n for n in self.calls_of.get(item, ()) if not self.calls[n].served)
        may_be_earlier = partial(self.story.is_order_unknown, self.calls[newest])
        return sum(n < newest or may_be_earlier(self.calls[n]) for n in failed)

    def last_served(self, key):
        return self.calls[self.newest_served[key]].began if key in self.newest_served else -1

    def waiting(self):
        """Those known to be: they have been tried and have no outcome yet, or have one just now."""
        settled = self.story.ending.settled.items()
        now = self.when
        return [n for n, (at, _) in settled if at == now or (at > now and self.has_failed(n))]

    def has_failed(self, item):
        calls = [self.calls[n] for n in self.calls_of.get(item, ())]
        return bool(calls) and not calls[-1].served and calls[-1].ended <= self.when

    def only_suspects_wait(self, key):
        return all(item in self.suspects for item in self.waiting() if self.keys[item] == key)

    def is_suspect_key(self, key):
        """ "It has never answered, and a call sent after its first failure has been served"."""
        own = [n for n, call in enumerate(self.calls) if self.keys[call.items[0]] == key]
        has_answered = key is None or key in self.newest_served
        return not has_answered and bool(own) and own[0] < self.newest_served.get(None, -1)

    def shares(self, items):
        suspect_keys = {*filter(self.is_suspect_key, {self.keys[item] for item in items})}
        others = [n for n in items if n not in self.suspects and self.keys[n] not in suspect_keys]
        return len(others) + len(suspect_keys)

    def silent_for(self, key):
        """Since the first call of the key, or of any key for None, after the last to be served."""
        after = self.calls[self.newest_served.get(key, -1) + 1 :]
        own = (call for call in after if key in (None, self.keys[call.items[0]]))
        return next((self.when - call.began for call in own), 0)

    def has_wait_run_out(self, key):
        waiting = self.waiting()
        if self.silent_for(None) >= wait_for(self.shares(waiting)):  # the limiter's has
            return True
        if key is None:
            return False
        own = [call for call in self.calls if self.keys[call.items[0]] == key]
        shares = self.shares([item for item in waiting if self.keys[item] == key])
        if self.silent_for(key) < wait_for(shares):
            return False
        # "While nothing at all is served, no other key's wait runs out before the limiter's."
        served = [call.ended for call in self.calls if call.served and call.ended <= self.when]
        is_silent = len(own) > 1 and max(served, default=-1) < own[-2].ended
        return self.is_suspect_key(key) or not is_silent
