from hypothesis import given
from hypothesis import strategies as st

from runpool._base.line import Line


@given(st.lists(st.tuples(st.sampled_from("ppprx"), st.integers(0, 3), st.integers(0, 999))))
def test_a_line_agrees_with_a_sorted_list(steps):
    line, entries = Line(), {}
    for seq, (action, rank, pick) in enumerate(steps * 8):
        if action == "p":
            entries[rank, seq] = line.push(rank, seq, (rank, seq))
        elif entries and action == "r":
            line.remove(entries.pop(list(entries)[pick % len(entries)]))
        elif entries:
            assert line.pop() == min(entries)
            del entries[min(entries)]
        assert line.first() is entries.get(min(entries, default=None))
    assert (line.size, sorted(line)) == (len(entries), sorted(entries))


def test_removed_entries_do_not_pile_up_behind_one_that_stays():
    line = Line()
    line.push(0, 0, "stays")
    for seq in range(1, 1000):
        line.remove(line.push(seq % 3, seq, None))
    assert len(line._in_order) + len(line._heap) < 40
    assert list(line) == ["stays"]
