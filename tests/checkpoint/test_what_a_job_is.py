"""The finer points of what counts as a change, tried in this process since that is quick.

In a program, «a|b» stands for a before an edit and b after it.
"""

import os
import sys
import time
from functools import partial
from types import ModuleType

import numpy
import pandas
import pytest
from test_changed_jobs import in_run

from runpool import Checkpoint, sync
from runpool._checkpoint.job.fingerprint import fingerprint

HEAD = "import collections, contextvars, dataclasses, functools, logging, os, typing\n"
HEAD += "import enum, pathlib, queue, random, string, types\n"
HEAD += "import httpx, jinja2, numpy, pandas, pydantic, requests, runpool, sqlalchemy\n"
HEAD += """
def installed(name):  # a class that passes for another package's
    return type(name, (), {'__module__': 'argparse'})
"""

CHANGES = {
    "a key that may be either": "D = {'a': «1|2», 'b': 0}\njob = lambda p: str(D[p or 'b'])",
    "a key that is chosen": "D = {'a': «1|2», 'b': 0}\njob = lambda p: D['a' if p else 'b']",
    "a write that may go elsewhere": """
        D = {'model': «1|2»}
        def job(p): (p or D)[p] = D['model']
        """,
    "a key that has a default": """
        def ask(p, options):
            options.setdefault('temperature', 0)
            return dict(options)
        job = functools.partial(ask, options={«|'temperature': 1»})
        """,
    "a key that has a named default": """
        DEFAULT, OPTIONS = 0, {'temperature': «1|2»}
        def job(p): return OPTIONS.setdefault('temperature', DEFAULT)
        """,
    "an item's method": """
        @dataclasses.dataclass
        class Task:
            def prompt(self): return '«a|b»'
        def job(task): return task.prompt()
        """,
    "what an item's method reads": """
        MODEL = '«a|b»'
        class Task(typing.NamedTuple):
            @property
            def model(self): return MODEL
            def run(self): return self.model
        job = Task.run
        """,
    "a method of an item's part": """
        class Page(pydantic.BaseModel):
            def render(self): return '«a|b»'
        def job(pages): return [page.render() for page in pages]
        """,
    "a variable with a prefix": """
        os.environ['APP_MODEL'] = '«a|b»'
        def setting(name): return os.environ[f'APP_{name}']
        def job(p): return setting('MODEL')
        """,
    "a registered function": """
        render = functools.singledispatch(lambda p: p)
        render.register(str, lambda p: '«a|b»')
        def job(p): return render(p)
        """,
    "a vectorized function": "f = numpy.vectorize(lambda p: «1|2»)\ndef job(p): return f(p)",
    "a context variable": "M = contextvars.ContextVar('m', default=«1|2»)\njob = lambda p: M.get()",
    "a dict's factory": "D = collections.defaultdict(lambda: «1|2»)\njob = lambda p: D[p]",
    "a tuple's method": "job = («1|2»,).__getitem__",
    "groups": "G = pandas.DataFrame({'a': [«1|2»]}).groupby('a')\njob = lambda p: G.get_group(p)",
    "an adapter": "A = pydantic.TypeAdapter(«int|str»)\njob = lambda p: A.validate_python(p)",
    "a quoted type": "class A(typing.TypedDict): x: '«int|str»'\njob = lambda p: A",
    "a schema that is defined later": """
        class Answer(pydantic.BaseModel): parts: list['Part']
        class Part(pydantic.BaseModel): text: «int|str»
        def job(p): return Answer.model_json_schema()
        """,
    "a quoted alias": """
        Label = typing.Literal['«a|b»']
        @dataclasses.dataclass
        class Answer: label: 'Label | None'
        def job(p): return Answer
        """,
    "a private default": "class A(pydantic.BaseModel): _m: int = «1|2»\njob = lambda p: A()._m",
    "a setter": "class A: x = property(id, lambda self, x: «1|2»)\njob = lambda p: A()",
    "a metaclass": """
        class Meta(type):
            def __getattr__(cls, name): return «1|2»
        class A(metaclass=Meta): ...
        def job(p): return A.model
        """,
    "what was set up before the batch": """
        class Service:
            def __enter__(self): self.model = MODEL
            def ask(self, p): return vars(self)
        MODEL, service = '«a|b»', Service()
        job = service.__enter__() or service.ask
        del MODEL
        """,
    "a key beside one that is set": """
        class Options:
            def __init__(self): self.kept = {}
            def __setitem__(self, key, value): self.kept[key] = value
        (options := Options())['model'] = '«a|b»'
        def job(p):
            options['last'] = p
            return options.kept
        """,
    "a client's own attribute": """
        class Api(httpx.Client):
            def ask(self, p): return vars(self)
        job = (api := Api()).ask
        api.model = '«a|b»'
        """,
    "a dict's order": "D = dict.fromkeys('«ab|ba»', 1)\njob = lambda p: D[p] and str(D)",
    "a large dict's order": "D = dict.fromkeys(range(999)[::«1|-1»])\njob = lambda p: [*D.items()]",
    "the order of what is looked up": "D = {'x': dict.fromkeys('«ab|ba»')}\njob = lambda p: D[p]",
    "a mapping's order": """
        D = types.MappingProxyType(dict.fromkeys('«ab|ba»'))
        def job(p): return list(D)
        """,
    "a namespace's order": "N = types.SimpleNamespace(«a=1, b=2|b=2, a=1»)\njob = lambda p: str(N)",
    "an enum's order": "E = enum.Enum('E', dict(«a=1, b=2|b=2, a=1»))\njob = lambda p: list(E)",
    "the order of keywords": "job = functools.partial(lambda p, **k: str(k), «a=1, b=2|b=2, a=1»)",
    "a fitted model": """
        (model := installed('Model')()).coef_ = numpy.array([«1|2»])
        def job(p): return model.predict(p)
        """,
    "a model's private array": """
        (model := installed('Model')())._fit_X = numpy.array([«1|2»])
        def job(p): return model.predict(p)
        """,
    "a model within a model": """
        (step := installed('Step')()).coef_ = «1|2»
        (model := installed('Pipeline')()).steps = [('last', step)]
        def job(p): return model.predict(p)
        """,
    "a model that has a path": """
        vars(model := installed('Model')()).update(file=pathlib.Path('a'), size=«1|2»)
        def job(p): return model.predict(p)
        """,
    "a loader's templates": """
        pages = jinja2.Environment(loader=jinja2.DictLoader({'a': '«a|b»'}))
        def job(p): return pages.get_template(p).render()
        """,
    "a seed": "rng = numpy.random.default_rng(«1|2»)\ndef job(p): return rng.random()",
    "a spawned seed": "rng = numpy.random.default_rng([1, 2]).spawn(2)[«0|1»]\njob = lambda p: rng",
    **{
        f"a variable in {use}": f"os.environ['APP_MODEL'] = '«a|b»'\n{setup}\njob = lambda p: {use}"
        for setup, use in [
            ("", "os.path.expandvars('use $APP_MODEL')"),
            ("", "os.path.expandvars('%APP_MODEL%')"),
            ("", "'{APP_MODEL}'.format_map(os.environ)"),
            ("", "'%(APP_MODEL)s' % os.environ"),
            ("T = string.Template('${APP_MODEL}s')", "T.substitute(os.environ)"),
            ("LONG = 'word ' * 999 + '$APP_MODEL'", "os.path.expandvars(LONG)"),
            ("FILE = pathlib.Path('$APP_MODEL/a')", "os.path.expandvars(FILE)"),
        ]
    },
    **{
        f"a file, by {use}": f"""
        os.environ['APP_MODEL'] = FILE = 'prompt.txt'
        (HERE := pathlib.Path()).joinpath(FILE).write_text('«a|b»')
        STYLE, FILES = 'prompt', {{'a': HERE / FILE}}
        def load_prompt(name): return open(name).read()
        def named(style): return open(f'{{style}}.txt').read()
        ALL, Style = [FILE], enum.StrEnum('Style', dict(A='prompt'))
        def job(p, given=FILE):
            local: object = HERE / 'prompt.txt'
            return {use}
        """
        for use in [
            "open('prompt.txt')",
            "open(FILE, 'rb')",
            "open(file=given, encoding='ascii')",
            "open(local)",
            "open(str(local), mode='r+')",
            "open(os.environ['APP_MODEL'])",
            "open(os.getenv('APP_MODEL', 'other.txt'))",
            "open(os.path.join(HERE, STYLE + '.txt'))",
            "open(f'{STYLE}.txt' if p else 'other.txt')",
            "FILES['a'].open()",
            "FILES['a'].read_text()",
            "pathlib.Path('prompt.txt').read_text('utf-8')",
            "(HERE.resolve() / 'a').with_name('%s.txt' % STYLE).read_bytes()",
            "pathlib.Path('a').parent.joinpath('{}.txt'.format(STYLE)).open('rb')",
            "pandas.read_csv(FILE)",
            "numpy.loadtxt(fname=FILE)",
            "load_prompt('prompt.txt')",
            "named(STYLE), named(p)",
            "[open(each) for each in ALL]",
            "[open(each) for each in ('other.txt', FILE)]",
            "asyncio.to_thread(local.read_text)",
            "open('{name}.txt'.format(name='PROMPT'.lower()))",
            "open(f'{Style.A}.txt')",
        ]
    },
    "bytes in memory": "B = __import__('io').BytesIO(b'«a|b»')\njob = lambda p: B.getvalue()",
    "an archive of arrays": """
        numpy.savez(file := __import__('io').BytesIO(), a=[«1|2»])
        A = numpy.load(file.seek(0) or file)
        def job(p): return A['a']
        """,
    "an enum's method": """
        class Tone(enum.Enum):
            def prompt(self): return '«a|b»'
        def job(tone): return tone.prompt()
        """,
    "how an item prints": """
        @dataclasses.dataclass
        class Task:
            def __str__(self): return '«a|b»'
        def job(task): return f'{task}'
        """,
    "an SDK's extra headers": """
        from openai import OpenAI
        client = OpenAI(api_key='k', base_url='http://localhost', default_headers={'beta': '«a|b»'})
        def job(p): return client.models.list()
        """,
    "a model's private state": """
        (model := installed('Model')())._weights = {'layer': [«1|2»]}
        def job(p): return model(p)
        """,
    "a number that is read from a client": """
        llm = type('Chat', (), dict(close=id, __module__='argparse'))()
        llm.temperature = «1|2»
        def job(p): return llm.ask(p, llm.temperature)
        """,
    "a subclass's headers": """
        class Api(httpx.Client):
            def ask(self, p): return self.get(p)
        job = Api(headers={'Accept-Language': '«en|fr»'}).ask
        """,
    "a repeated parameter": "C = httpx.Client(params={'f': ['a', '«b|c»']})\njob = C.get",
    "a server in a connection string": """
        os.environ['APP_CONNECTION_STRING'] = 'AccountName=«a|b»;AccountKey=c'
        def job(p): return os.getenv('APP_CONNECTION_STRING')
        """,
    "an old generator's seed": "rng = numpy.random.RandomState(«1|2»)\njob = lambda p: rng.rand()",
    "a generator's subclass": "class R(random.Random): ...\njob = R(«1|2»).choice",
    "an inner function's default": "M = «1|2»\ndef job(p): return (lambda M=M: M)()",
    "a comprehension's source": "M = [«1|2»]\ndef job(p): return [M for M in M]",
    "an inner class": """
        M = «1|2»
        def job(p):
            class A: M = M
        """,
    "an object's own `add`": """
        class Sum:
            def add(self, p): self.total = p * «1|2»
        total = Sum()
        def job(p): total.add(p)
        """,
    "a wrapper's key": """
        job = runpool.sync.Limiter()(lambda p: runpool.current_job().key, key='«a|b»')
        """,
    "a model's token": "YES_TOKEN = '«Yes|True»'\njob = lambda p: YES_TOKEN",
    "a token to stop at": "STOP_TOKEN = '«a|b»'\njob = lambda p: STOP_TOKEN",
    "a long token": "TOKEN = '<|reserved_special_token_«1|2»|>'\njob = lambda p: TOKEN",
    "one of some tokens": "TOKEN = {'yes': '«Yes|True»'}\njob = lambda p: TOKEN['yes']",
    "a token written in place": "def job(p): return dict(yes_token='«Yes|True»')",
    "a token in the environment": """
        os.environ['YES_TOKEN'] = '«Yes|True»'
        def job(p): return os.getenv('YES_TOKEN')
        """,
    "the working directory": "os.environ['PWD'] = '/«a|b»'\njob = lambda p: os.environ['PWD']",
}

RESUMES = {
    "a subclass of httpx's client": """
        class Api(httpx.Client):
            def ask(self, p): return self.get('http://localhost')
        reply = lambda _: httpx.Response(200)
        job = Api(transport=httpx.MockTransport(reply), timeout=«1|2»).ask
        """,
    "a subclass of requests' session": """
        class Api(requests.Session):
            def ask(self, p): self.cookies.set(p, p)
        job = Api().ask
        """,
    "a subclass of a logger": """
        log = type('Log', (logging.Logger,), {})('log')
        def job(p): log.debug(p)
        """,
    "a tally": "tally = collections.Counter()\ndef job(p): tally.update(('calls', 'asks'))",
    "keys written in place": """
        def job(p):
            api_key: str = '«a|b»'
            job.password = '«a|b»'
        """,
    "a method that is not called": """
        @dataclasses.dataclass
        class Task:
            def show(self): return '«a|b»'
        def job(task): return task.upper()
        """,
    "the order of a dict that is only looked up in": """
        D = dict.fromkeys('«ab|ba»', 1)
        def job(p): return p in D and D[p] and D.get(p)
        """,
    "methods that change places": """
        class A:
            def «a|b»(self): ...
            def «b|a»(self): ...
        def job(p): return A
        """,
    "generators without a seed": """
        all = random.SystemRandom(), numpy.random.default_rng(), numpy.random.RandomState()
        def job(p): return all[0].random(), all[1].random(), all[2].rand()
        """,
    "the modules' own generators": """
        from random import gauss
        from numpy.random import rand
        def job(p): return random.uniform(0, 1), numpy.random.normal(), gauss(), rand()
        """,
    "what is only written": """
        calls, log, seen, stats = «0|7», [«|1»], {«0|1»}, {'n': «0|7», 'model': 'm'}
        by_item, groups = collections.Counter(«|'z'»), collections.defaultdict(list«|, z=[1]»)
        def job(p):
            global calls
            calls += 1
            stats['n'] += 1
            by_item[p] += 1
            log.append(p)
            seen.update([p])
            groups[p].extend([stats['model']])
        """,
    "a local that has a global's name": """
        text = word = row = error = «1|2»
        def job(p):
            text = p.title().text if not p else [word for word in p]
            try: return text, (lambda row: row)(p)
            except ValueError as error: return error
        """,
    "a method that does not use its object": """
        class Service:
            def prompt(self, p): return p
            def ask(self, p): return self.prompt(p)
        (service := Service()).started = «1|2»
        job = service.ask
        """,
    "a queue of asyncio's": "done = __import__('asyncio').Queue()\ndef job(p): done.put_nowait(p)",
    "a thread's own storage": """
        mine = __import__('threading').local()
        def job(p): mine.calls = getattr(mine, 'calls', 0) + 1
        """,
    "a bar": """
        bar = __import__('tqdm').tqdm(['http://«a|b»'], file=__import__('io').StringIO())
        def job(p): bar.update(), bar.set_postfix(last=p)
        """,
    "an id that a model keeps": """
        (model := installed('Model')()).words = words = ['a']
        model._words_id = id(words)
        def job(p): return model
        """,
    "cookies": """
        (session := requests.Session()).cookies['visit'] = '«a|b»'
        client, cookies = httpx.Client(cookies={'visit': '«a|b»'}), httpx.Cookies({'v': '«a|b»'})
        def job(p): return session, client, cookies
        """,
    "passwords": """
        URL, DSN = 'postgresql://me:«a|b»@db/x', "host=db password='«a|b» c' dbname=x"
        os.environ['APP_CONNECTION_STRING'] = 'AccountName=me;AccountKey=«a|b»==;Suffix=x'
        def job(p): return URL, DSN, 'redis://:«a|b»@db/0', os.getenv('APP_CONNECTION_STRING')
        """,
    "a key that the job does not read": """
        def job(p): return p
        job = runpool.sync.Limiter()(job, key='«a|b»')
        """,
    "a file that is written": """
        OUT = pathlib.Path('out.txt')
        def job(p):
            with open('log.txt', 'a') as log, OUT.open(mode='a') as out, open(OUT, 'ab'):
                log.write(p), out.write(p)
        """,
    "a credential's file": """
        pathlib.Path('api_key.txt').write_text('«a|b»')
        def job(p): return pathlib.Path('api_key.txt').read_text()
        """,
    "a generator that is used": "rng = numpy.random.default_rng(1)\ndef job(p): rng.random()",
    "a queue": "done = queue.Queue()\ndef job(p): done.put(p)",
    "a client that cannot be closed": """
        engine = sqlalchemy.create_engine('sqlite://', pool_recycle=«1|2»)
        def job(p): engine.connect().close(), engine.dispose()
        """,
    "an object that holds a credential": """
        vars(login := installed('Login')()).update(token=None, expiry=«1|2»)
        def job(p): return login
        """,
    "a template that has been loaded": """
        pages = jinja2.Environment(loader=jinja2.DictLoader({'a': 'a'}))
        def job(p): return pages.get_template(p).render()
        """,
    "tokens that were issued": """
        HF_TOKEN, ACME_TOKEN = '«a|b»', '«a|b»9f8c1d7e-52b04a6c'
        os.environ['YES_TOKEN'] = ACME_TOKEN
        def job(p): dict(a=HF_TOKEN, b=ACME_TOKEN, c='$YES_TOKEN', token='«a|b»9f8c1d7e52b04a6c')
        """,
}

FILLED = {
    "a counter in a base class": """
        class Base:
            calls = 0
            def ask(self, p): self.calls += 1
        class Service(Base):
            def ask(self, p): return super().ask(p)
        job = Service().ask
        """,
    "a default that is filled in": "D = {}\ndef job(p): D.setdefault('temperature', 0)",
    "a counter in a context manager": """
        class Usage:
            calls = 0
            def __enter__(self): self.calls += 1
            def __exit__(self, *error): ...
        usage = Usage()
        def job(p):
            with usage: ...
        """,
    "a counter in a constructor": """
        class Agent:
            made = 0
            def __init__(self): Agent.made += 1
        def job(p): Agent()
        """,
    "a cache of a class of its own": """
        class Cache:
            def __init__(self): self.kept = {}
            def __setitem__(self, key, value): self.kept[key] = value
            def __contains__(self, key): return key in self.kept
        cache = Cache()
        def job(p):
            if p not in cache: cache[p] = 1
        """,
    "a seeded generator": "rng = random.Random(1)\ndef job(p): rng.random()",
    "a count": "n = __import__('itertools').count()\ndef job(p): next(n)",
    "a conversation": "said = ['hello']\ndef job(p):\n    said.append(p)\n    return len(said)",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(program, run):
        (path := tmp_path / f"{run}.py").write_text(HEAD + in_run(run, program))
        monkeypatch.setitem(sys.modules, "program", module := ModuleType("program"))
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module.job

    for name in ("APP_MODEL", "APP_CONNECTION_STRING", "YES_TOKEN", "PWD"):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
    monkeypatch.chdir(tmp_path)
    return load


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, load):
    first, again, edited = (fingerprint(load(CHANGES[change], run)).whole for run in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize("resume", RESUMES)
def test_a_job_is_the_same_after_it_has_run_and_when_it_is_made_again(resume, load):
    first = fingerprint(job := load(RESUMES[resume], 1))
    job("a")
    assert fingerprint(job).whole == first.whole == fingerprint(load(RESUMES[resume], 2)).whole
    assert not first.opaque


@pytest.mark.parametrize("name", FILLED)
def test_a_job_that_changes_what_it_reads_runs_again_here_or_from_the_start(name, load, tmp_path):
    def run(job, items):
        sync.map_concurrent(job, items, concurrency=1, checkpoint=tmp_path / "db")

    at_first = fingerprint(job := load(FILLED[name], 1)).whole
    run(job, "a")
    assert fingerprint(job).whole != at_first
    run(job, "ab")
    run(job, "abc")
    run(load(FILLED[name], 1), "abcd")
    assert len(list(Checkpoint(tmp_path / "db").results())) == 4


def test_a_tables_method_does_not_make_pandas_the_programs():
    began = time.process_time()
    one, other = (fingerprint(pandas.DataFrame({"a": [n]}).query).whole for n in (1, 2))
    assert one != other and time.process_time() - began < 2


@pytest.mark.parametrize("use", ["row['path']", "row.get('Prompt')", "row['app_model']"])
def test_a_key_is_not_the_variable_that_is_spelt_so_in_capitals(use, load, monkeypatch):
    job = load(f"def job(row): return {use}, os.environ['YES_TOKEN']", 1)
    before = fingerprint(job).whole
    for name in ("PATH", "PROMPT", "APP_MODEL"):
        monkeypatch.setenv(name, "another")
    assert fingerprint(job).whole == before


@pytest.mark.parametrize(
    "use",
    [
        "os.environ['app_model']",
        "os.environ.get('app_model', 'a')",
        "os.getenv(key=NAME)",
        "environ[NAME]",
        "setting('model')",
    ],
)
def test_a_variable_counts_if_it_is_looked_up_in_small_letters(use, load, monkeypatch):
    program = f"""
        from os import environ
        NAME = 'app_model'
        def setting(name): return os.getenv(f'app_{{name}}')
        def job(p): return {use}
        """
    monkeypatch.setenv("app_model", "a")
    before = fingerprint(job := load(program, 1)).whole
    monkeypatch.setenv("app_model", "b")
    assert fingerprint(job).whole != before


def test_the_working_directory_is_no_password(tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", str(tmp_path))
    kept = Checkpoint(tmp_path / "db")
    sync.map_settled(os.stat, [tmp_path / "missing"], checkpoint=kept)
    assert repr(str(tmp_path / "missing")) in next(kept.failures()).message


@pytest.mark.parametrize(
    "make",
    [
        lambda end: {str(n): numpy.full(8, n // 29_999 * end) for n in range(30_000)},
        lambda end: {(n, "x"): n // 99_999 * end for n in range(100_000)},
    ],
    ids=["embeddings", "pairs as keys"],
)
def test_a_large_table_is_not_gone_through_value_by_value(make):
    jobs = [partial(max, make(end)) for end in (1, 1, 2)]
    began = time.process_time()
    first, again, edited = (fingerprint(job).whole for job in jobs)
    assert first == again != edited and time.process_time() - began < 2.5
