"""Looking at a job is harmless, and `version=` and `on_change=` overrule what it finds."""

import collections
import dataclasses
import datetime
import re
import runpy
import traceback
from functools import partial

import django.conf
import jinja2
import numpy
import pandas
import pytest
from helpers import echo

from runpool import Checkpoint, Limiter, in_thread, sync
from runpool._base.credentials import is_credential
from runpool._checkpoint.job.fingerprint import fingerprint


def of(job):
    return fingerprint(job).whole


def reading(setting):
    return of(lambda item: (item, setting))


def test_none_of_the_programs_code_is_run():
    def alarm(*args):
        calls.append(traceback.format_stack(limit=5))
        raise RuntimeError

    class Meta(type):
        __getattr__ = alarm

    class Lazy(metaclass=Meta):
        __getattr__ = __iter__ = __len__ = __eq__ = __hash__ = __repr__ = __bool__ = alarm
        model = __class__ = __dict__ = dtype = __wrapped__ = property(alarm)

        def __call__(self, item):
            return self.model, self.other.more

    class Proxy(Lazy):
        __getattribute__ = alarm

    def subclass_of(base, *args):
        names = ["__getattr__", "__iter__", "__getitem__", "items", "__str__", "__len__", "encode"]
        return type("Own", (base,), dict.fromkeys(names, alarm) | {"dtype": property(alarm)})(*args)

    calls = []
    containers = [(dict, {"a": 1}), (list, [1]), (set, [1]), (tuple, [1]), (str, "a"), (int, 1)]
    for value in (Lazy(), Proxy(), Lazy, *(subclass_of(*each) for each in containers)):
        of(lambda item, value=value: (value.model, value["a"], value.append(1), value(item)))
        of(partial(echo, [value] * 300, key={"a": value}))
    digests = {of(Lazy()), of(Proxy())}
    assert len(digests) == 2 and not calls


def chain(length, end):
    for _ in range(length):
        end = {"next": [end]}
    return end


def shared(levels, end):
    for _ in range(levels):
        end = [end, end]
    return end


def ring(end):
    (value := [end] * 300).append({"back": value, "again": value})
    return value


@dataclasses.dataclass
class Row:
    text: object


def with_last(make, **options):
    return lambda end: make([0] * 999 + [end], **options)


KINDS = {
    "deep": partial(chain, 20_000),
    "shared": partial(shared, 200),
    "a cycle": ring,
    "a long text, many times": lambda end: [*["x" * 10**7] * 10**4, end],
    "a range": lambda end: range(10**15 + end),
    "rows": lambda end: [{"n": [n]} for n in range(999)] + [{"n": [end]}],
    "records": lambda end: [*map(Row, range(999)), Row(end)],
    "dated rows": lambda end: [
        (Row(datetime.date(2030, 1, 1 + n // 511 * end)),) for n in range(512)
    ],
    "a large dict": lambda end: dict.fromkeys(range(999)) | {999: end},
    "a large set": lambda end: {*map(str, range(999)), f"x{end}"},
    "a deque": with_last(collections.deque),
    "an array": with_last(numpy.array),
    "arrays in a list": lambda end: [numpy.zeros(2).reshape(end, -1)] * 300,
    "a Series": with_last(pandas.Series, dtype="category"),
    "a ChainMap": lambda end: collections.ChainMap({"a": end}),
    "a template": lambda end: jinja2.Template(f"{{{{ p }}}} {end}"),
    "a format": lambda end: f"{{}} {end}".format,
    "a class": lambda end: type("Own", (), {"MODEL": end}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_at_the_far_end_of_a_setting_is_seen(kind):
    make = KINDS[kind]
    assert reading(make(1)) == reading(make(1)) != reading(make(2))


def test_djangos_settings():
    def job(model):
        (settings := django.conf.LazySettings()).configure(MODEL=model)
        return lambda _: settings.MODEL

    assert of(job("a")) == of(job("a")) != of(job("b"))


def test_settings_that_change_places():
    def job(one, other):
        return partial(lambda item, steps: steps, steps=[lambda: one, lambda: other])

    def step(model):
        return lambda: model

    assert of(job(1, 2)) != of(job(2, 1)) and reading([step(1), step(2)]) != reading(
        [step(2), step(1)]
    )


def test_which_names_are_credentials():
    yes = """API_KEY apiKey OPENAI_KEY OpenAIKey GITHUB_TOKEN token secret client_secret password
        DB_PASSWORD X-Api-Key Authorization Set-Cookie AWS_ACCESS_KEY_ID API_KEY_2 apikey PGPASSWORD
        AWS_BEARER_TOKEN_BEDROCK GITHUB_PAT AZURE_STORAGE_CONNECTION_STRING"""
    no = """max_tokens sort_key key KEYS eos_token next_page_token TOKEN_LIMIT PASSWORD_RULES author
        cache_key tokenizer secret_word keyword id _ 1 pat date_pat string"""
    assert [name for name in (yes + " " + no).split() if is_credential(name)] == yes.split()


def test_a_script_that_is_edited_as_it_runs(tmp_path):
    def load(text):
        script.write_text(text)
        return runpy.run_path(str(script))["ask"]

    script, text = tmp_path / "script.py", "def ask(_):\n    return 'old'\n"
    unedited = of(ask := load(text))
    load("def helper():\n    pass\n\n" + text)
    assert of(ask) == unedited
    edited = load(text.replace("old", "newer"))
    assert of(ask) != of(edited)


def test_a_job_without_source():
    def job(model, answer="MODEL", log=()):
        text = f"def job(_):\n    log.append(1)\n    return {answer}"
        exec(text, names := {"MODEL": model, "log": list(log)})
        return names["job"]

    assert of(job("a")) == of(job("a"))
    others = job("b"), job("a", "MODEL * 2"), job("a", log=[1])  # each name counts whole
    assert len({of(job("a")), *map(of, others)}) == 4


def test_wrappers_methods_and_callable_objects_are_seen_through():
    class Client:
        def __call__(self, item):
            return item

    for wrapped in (Client().__call__, Limiter()(in_thread(partial(Client())))):
        assert of(wrapped) == of(Client()) != of(echo)


@pytest.fixture
def run(tmp_path):
    def run(fn, items, **options):
        return sync.map_concurrent(fn, items, checkpoint=Checkpoint(tmp_path / "db", **options))

    return run


def test_keep_and_rerun(run, tmp_path):
    assert run(str, []) == [] and run(float, [1, 2]) == [1.0, 2.0]  # nothing was stored by `str`
    assert run(str, [1, 3], on_change="keep") == [1.0, "3"]
    assert run(str, [2, 3], on_change="rerun") == [2.0, "3"]  # it has not changed since
    with pytest.raises(ValueError, match="stored without id="):
        run(str, [1], id=str)
    assert run(hex, [2, 1], on_change="rerun") == run(hex, [2, 1]) == ["0x2", "0x1"]
    assert len(list(Checkpoint(tmp_path / "db").results())) == 2


def test_a_version_takes_over(run, tmp_path):
    assert run(float, [1]) == [1.0]
    with pytest.raises(ValueError, match="holds 1 result"):
        run(str, [1], version=0)
    assert run(float, [1], version=0) == run(str, [1], version=0) == [1.0]
    for other in ({}, {"version": "0"}, {"version": ("confidential", 0)}):
        with pytest.raises(ValueError, match=r"change to (the use of )?version=") as caught:
            run(float, [1], **other)
        assert "confidential" not in str(caught.value)
    assert run(str, [1], version=["confidential"], on_change="keep") == [1.0]
    assert b"confidential" not in (tmp_path / "db").read_bytes()
    assert run(hex, [1], version=2, on_change="rerun") == ["0x1"]
    with pytest.raises(TypeError, match=r"version must be a plain value.* is or holds a object"):
        Checkpoint("db", version=[object()])


def test_a_first_version_with_rerun_starts_over_and_on_change_is_logged(run, caplog):
    run(str, [1])
    run(str, [1], version=1, on_change="rerun")
    run(str, [1], version=1, on_change="rerun")
    run(str, [1], version=2, on_change="keep")
    assert [re.search("kept|deleted", each)[0] for each in caplog.messages] == ["deleted", "kept"]
