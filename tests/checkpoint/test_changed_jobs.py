"""Programs that are edited between two runs, each in a process of its own.

In a program, «a|b» stands for a in the first run and b in the second.
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest
from jupyter_client.manager import start_new_kernel

HEAD = "import dataclasses, os, re, sys\nfrom functools import partial\nimport runpool\n"
TAIL = """
try:
    print(runpool.sync.map_concurrent(job, ["a", "b"], concurrency=1, checkpoint="run.db"))
except ValueError as error:
    print(error)
"""

# Each with the name that its refusal must give. "tiny" and "huge" must not appear anywhere.
CHANGES = {
    "code": ("the code of job", "def job(p): return p + '«tiny|huge»'"),
    "a global": ("MODEL", "MODEL = '«tiny|huge»'\ndef job(p): return p + MODEL"),
    "a number": ("T", "T = «0|0.0»\nasync def job(p): return f'{p}{T}'"),
    "a closure": ("model", "job = (lambda model: lambda p: p + model)('«tiny|huge»')"),
    "a default": ("model", "M = '«tiny|huge»'\ndef job(p, *, model=M): return p + model"),
    "a partial": ("model", "job = partial(lambda model, p: p + model, '«tiny|huge»')"),
    "the environment": (
        "the environment variable MODEL",
        "def job(p): return p + os.environ['MODEL']",
    ),
    "a variable that is newly set": (
        "the environment variable LATER",
        "NAME = 'LATER'\ndef job(p): return p + os.getenv(NAME, '')",
    ),
    "the command line": ("sys.argv[1]", "def job(p): return p + sys.argv[1]"),
    "argparse": (
        "args.model",
        """
        import argparse
        (parser := argparse.ArgumentParser()).add_argument("model")
        args = parser.parse_args()
        def job(p): return p + args.model
        """,
    ),
    "a helper's code": (
        "the code of prompt",
        "def prompt(p): return p + '«tiny|huge»'\ndef job(p): return [prompt(c) for c in p]",
    ),
    "a cached helper's global": (
        "STYLE",
        """
        from functools import cache
        STYLE = '«tiny|huge»'
        style = cache(lambda: STYLE)
        def job(p): return p + style()
        """,
    ),
    "another module": ("config.MODEL", "import config\ndef job(p): return p + config.MODEL"),
    "an import in the job": (
        "config.MODEL",
        "def job(p):\n    from config import MODEL\n    return p + MODEL",
    ),
    "an installed job": ("MODEL", "sys.path.append('site-packages')\nfrom app.jobs import job"),
    "self": (
        "self.model",
        """
        class Service:
            def __init__(self, model): self.model, self.calls = model, 0
            def close(self): ...
            @property
            def name(self): return self.model
            def ask(self, p):
                self.calls += 1
                return p + self.name
        job = Service('«tiny|huge»').ask
        """,
    ),
    "a base class": (
        "the code of __call__",
        """
        class Base:
            def __call__(self, p): return p + '«tiny|huge»'
        class Job(Base):
            def __call__(self, p): return super().__call__(p)
        job = Job()
        """,
    ),
    "another method": (
        "fn (now translate)",
        """
        class Service:
            async def summarise(self, p): return p[:1]
            async def translate(self, p): return p.upper()
        job = partial(runpool.Limiter().run, Service().«summarise|translate»)
        """,
    ),
    "a dataclass with an odd field": (
        "config",
        """
        @dataclasses.dataclass(slots=True)
        class Config:
            model: str
            out: object = sys.stderr
        job = partial(lambda p, config: p + repr(config)[:18], config=Config('«tiny|huge»'))
        """,
    ),
    "a pydantic model": (
        "config",
        """
        import pydantic
        class Config(pydantic.BaseModel):
            model: str
        job = partial(lambda p, config: config.model_dump(), config=Config(model='«tiny|huge»'))
        """,
    ),
    "a schema": (
        "Answer",
        """
        import pydantic
        class Part(pydantic.BaseModel):
            text: str = pydantic.Field(description='«tiny|huge»')
        class Answer(pydantic.BaseModel):
            parts: list[Part] | None
        def job(p): return len(Answer.model_json_schema())
        """,
    ),
    "an attrs model": (
        "CONFIG",
        """
        import attrs
        CONFIG = attrs.make_class('Config', ['model'], slots=True)('«tiny|huge»')
        def job(p): return attrs.asdict(CONFIG)
        """,
    ),
    "a client that is a model": (
        "llm",
        """
        sys.path.append('site-packages')
        from chat import Chat
        llm = Chat(model='«tiny|huge»', api_key='hunter-«one|two»')
        def job(p): return llm.invoke(p)
        """,
    ),
    "a key beside a counter": (
        "STATE",
        """
        STATE = {'calls': 0, 'model': '«tiny|huge»'}
        def job(p):
            STATE['calls'] += 1
            STATE.update({'last': p}, at=p)
            STATE.setdefault('first', p)
            return '{model}'.format(**STATE)
        """,
    ),
    "a copy that is added to": (
        "options",
        """
        def ask(p, options):
            options = dict(options)
            options[p] = 1
            return options
        job = partial(ask, options={'model': '«tiny|huge»'})
        """,
    ),
    "a setter that the job does not call": (
        "SERVICE",
        """
        class Service:
            def add(self, p): return self.model
            def use(self, model): self.model = model
        (SERVICE := Service()).use('«tiny|huge»')
        def job(p): return SERVICE.add(p) + str(vars(SERVICE))
        """,
    ),
    "an item's class in another module": (
        "the code of prompt",
        """
        from tasks import load
        def job(p): return p.prompt() if p == 0 else p
        """,
    ),
    "max_tokens": ("max_tokens", "max_tokens = «1|2»\ndef job(p): return p * max_tokens"),
    "sort_key": ("sort_key", "sort_key = '«tiny|huge»'\ndef job(p): return p + sort_key"),
    "a regex": ("TOKEN", "TOKEN = re.compile('a'«|, re.I»)\ndef job(p): return TOKEN.split(p)"),
    "a template": (
        "PROMPT",
        """
        import string
        PROMPT = string.Template('$p «tiny|huge»')
        def job(p): return PROMPT.substitute(p=p)
        """,
    ),
    "a URL": (
        "BASE",
        "import yarl\nBASE = yarl.URL('http://«tiny|huge»')\ndef job(p): return str(BASE / p)",
    ),
    "one cell of a table": (
        "TABLE",
        """
        import pandas
        TABLE = pandas.DataFrame({'n': range(5000), 'text': ['x'] * 5000})
        TABLE.loc[2500, 'text'] = '«tiny|huge»'
        def job(p): return TABLE.loc[2500, 'text']
        """,
    ),
    "an ini file's section": (
        "INI",
        """
        import configparser
        (INI := configparser.ConfigParser()).read_string('[llm]\\nmodel=«tiny|huge»')
        def job(p): return INI['llm']['model']
        """,
    ),
    "an enum's value": (
        "Model",
        "import enum\nclass Model(enum.Enum): A = '«tiny|huge»'\njob = lambda p: Model.A.value",
    ),
    "a library's function": (
        "HASH",
        "import hashlib\nHASH = hashlib.«md5|sha1»\ndef job(p): return HASH(p.encode()).digest()",
    ),
    "a decorator's argument": (
        "model",
        """
        from functools import wraps
        def using(model):
            return lambda fn: wraps(fn)(lambda p: fn(p) + model)
        @using('«tiny|huge»')
        def job(p): return p
        """,
    ),
    "a function in a dict": (
        "STEPS",
        "STEPS = {'a': str.«upper|lower», 'b': len}\ndef job(p): return STEPS[p](p)",
    ),
    "a setting that may be filled in": (
        "self.model",
        """
        class Service:
            def ask(self, p):
                if self.model is None: self.model = 'default'
                return p + self.model
        (service := Service()).model = '«tiny|huge»'
        job = service.ask
        """,
    ),
    "a setting with a fallback": (
        "MODEL",
        """
        MODEL = '«tiny|huge»'
        def job(p):
            global MODEL
            try: return p + MODEL
            except OSError: MODEL = 'fallback'
        """,
    ),
    "a conversation": (
        "messages",
        """
        messages = ['«tiny|huge»']
        def job(p):
            messages.append(p)
            return len(messages)
        """,
    ),
    "parameters that are updated": (
        "PARAMS",
        """
        PARAMS = {'model': '«tiny|huge»'}
        def job(p):
            PARAMS.update({p: 1})
            return len(PARAMS)
        """,
    ),
    "a cache that is loaded": (
        "cache",
        """
        cache = {'a': '«tiny|huge»'}
        def job(p):
            if p not in cache: cache[p] = p
            return cache[p]
        """,
    ),
    "the last of a list": (
        "C[-2]",
        "C = ['«tiny|huge»', 0]\ndef job(p):\n    C[-1] = p\n    return C[-2]",
    ),
    "a session's parameters": (
        "session",
        """
        import requests
        (session := requests.Session()).params = {'model': '«tiny|huge»'}
        def job(p): return session.prepare_request(requests.Request('GET', 'http://a')).url
        """,
    ),
    "a seed": ("rng", "import random\nrng = random.Random(«1|2»)\ndef job(p): return rng.random()"),
    "a statement": (
        "QUERY",
        """
        from psycopg import sql
        QUERY = sql.SQL('SELECT {}').format(sql.Identifier('«tiny|huge»'))
        def job(p): return QUERY.as_string()
        """,
    ),
    "an offset": (
        "DAYS",
        "import pandas\nDAYS = pandas.offsets.BDay(«5|6»)\ndef job(p): return str(DAYS)",
    ),
    "a template's globals": (
        "PAGE",
        """
        import jinja2
        (PAGE := jinja2.Template('{{ model }}')).globals['model'] = '«tiny|huge»'
        def job(p): return PAGE.render()
        """,
    ),
    "a batch's key": (
        "key=",
        """
        async def ask(prompts): return [runpool.current_job().key for _ in prompts]
        job = runpool.batched(ask, 5, key='«tiny|huge»')
        """,
    ),
    "a setting on a lazy module": (
        "openai.api_version",
        "import openai\nopenai.api_version = '«tiny|huge»'\ndef job(p): return openai.api_version",
    ),
    "a module's base URL": (
        "openai",
        "import openai\nopenai.base_url = 'http://«tiny|huge»'\njob = lambda p: bool(openai.chat)",
    ),
    "a library that the job imports": (
        "sys.argv[1]",
        "def job(p):\n    import sys as system\n    return system.argv[1]",
    ),
    "a file": ("the file config.py", "def job(p): return len(open('config.py').read())"),
    "a module beside an SDK": (
        "MODEL",
        "sys.path.append('task')\nfrom handler import ask\njob = lambda p: ask(p)",
    ),
    "a published client's model": (
        "self",
        "sys.path.append('task')\nimport sdk\njob = sdk.Client('«tiny|huge»').ask",
    ),
}
if sys.version_info >= (3, 12):
    CHANGES["a type alias"] = (
        "Answer",
        """
        import pydantic, typing
        type Label = typing.Literal['«tiny|huge»'] | list[Label]
        class Answer(pydantic.BaseModel): label: Label
        def job(p): return len(Answer.model_json_schema())
        """,
    )
if sys.version_info >= (3, 14):
    CHANGES["a t-string"] = "T", "T = t'{[\"«tiny|huge»\", len]}'\ndef job(p): return T.strings"
if sys.version_info >= (3, 15):
    CHANGES["a lazy import"] = "config.MODEL", "lazy import config\ndef job(p): return config.MODEL"
    CHANGES["a lazy name"] = "MODEL", "lazy from config import MODEL\ndef job(p): return MODEL"

# The job returns the number of its process, so a second run that prints the same has run nothing.
RESUMES = {
    "a replaced key": """
        API_KEY, GITHUB_TOKEN = 'hunter-«one|two»', 'hunter-«one|two»'
        HEADERS = {'Authorization': 'Bearer ' + API_KEY, 'x-api-key': API_KEY}
        def ask(p, secret, password='hunter-«one|two»'):
            dict(a=API_KEY, b=GITHUB_TOKEN, c=os.environ['OPENAI_API_KEY'], **HEADERS)
            dict(api_key='hunter-«one|two»')
            return os.getpid()
        job = partial(ask, secret=API_KEY)
        """,
    "counters": """
        from collections import Counter
        calls, stats, by_item = «0|7», {'calls': «0|7», 'model': 'm'}, Counter(«|'ab'»)
        def job(p):
            global calls
            calls += 1
            stats['calls'] += 1
            by_item[p] += 1
            str(stats['model'])
            return os.getpid()
        """,
    "counters in a closure and an object": """
        class Service:
            def __init__(self, *state): self.calls, self.seen = state
            def count(self, p):
                self.calls += 1
                self.seen.append(p)
        def make(service, done):
            def job(p):
                nonlocal done
                done += 1
                service.count(p)
                return os.getpid()
            return job
        job = make(Service(«0, []|7, [7]»), «0|7»)
        """,
    "a cache that the job fills": """
        from collections import defaultdict
        cache, groups = {}, defaultdict(list«|, z=[1]»)
        def ask(p, cache):
            if p not in cache:
                cache[p.lower()] = os.getpid()
            groups[p].append(p)
            return cache[p]
        job = lambda p: ask(p, cache=cache)
        """,
    "a client": """
        import httpx, threading
        client, lock = httpx.Client(timeout=«5|9»), threading.«Lock|RLock»()
        limit = runpool.sync.Limiter(«1|2»)
        def job(p):
            with lock, limit:
                client.build_request('GET', 'http://localhost')
            return os.getpid()
        """,
    "a logger and a file": """
        import logging
        log, out = logging.getLogger(«|'batch'»), open('«one|two».log', 'w')
        def job(p):
            log.info(p)
            print(p, file=out)
            return os.getpid()
        """,
    "comments and layout": """
        def job(p):«|  # reworded»
            «|# and a new one»
            text = «f"{p!r:>3}" + 'x'|(f'{p!r:>3}'\n                + "x")»
            return os.getpid()
        """,
    "a moved function": "«def job(p): return os.getpid()|from moved import job»",
    "another hash seed": """
        WORDS = {'a', 'b', 'c', 1, (2, 'x'), frozenset('xyz')}
        LENGTHS = {word: 1 for word in set('abcdef') | set(map(str, range(999)))}
        def job(p): return (p in WORDS or p in {'x', 'y', 'z'}) and LENGTHS[p] and os.getpid()
        """,
    "what the job does not read": """
        import time, types
        STARTED, args = time.time(), types.SimpleNamespace(model='m', concurrency=«8|16»)
        def other(): return '«tiny|huge»'
        def job(p): return args.model and os.getpid()
        """,
    "new wrappers": """
        import tenacity
        «|@runpool.Limiter(3)(timeout=9)»
        «|@tenacity.retry(stop=tenacity.stop_after_attempt(3))»
        async def job(p): return os.getpid()
        """,
    "another package's globals": """
        sys.path.append('site-packages')
        from app.jobs import job as theirs
        def job(p): return theirs(p) and os.getpid()
        """,
    "an SDK in a folder of its own": """
        sys.path.append('task')
        import sdk
        client = sdk.Client('m')
        def job(p): return client.ask(p) and sdk.started() and os.getpid()
        """,
    "a module that has become lazy": """
        import json
        «|json.__getattr__ = lambda name: 1 / 0»
        def job(p): return json.loads(json.dumps(os.getpid()))
        """,
    "a log and a database that are written": """
        import sqlite3
        def job(p):
            with open('job.log', 'a') as log, sqlite3.connect('own.db') as db:
                db.execute('CREATE TABLE IF NOT EXISTS t (p)').execute('INSERT INTO t VALUES (1)')
                log.write(p)
            return os.getpid()
        """,
    "a key in a client that is a model": """
        sys.path.append('site-packages')
        from chat import Chat
        llm = Chat(model='m', api_key='hunter-«one|two»')
        def job(p): return llm.invoke(p) and os.getpid()
        """,
}

BESIDE = {
    "config.py": "MODEL = '«tiny|huge»'",
    "tasks.py": """
        import typing
        class Task(typing.NamedTuple):
            def prompt(self): return '«tiny|huge»'
        def load(): return [Task()]
        """,
    "moved.py": "import os\n\n\ndef job(p):\n    return os.getpid()",
    "task/handler.py": "MODEL = '«tiny|huge»'\ndef ask(p): return MODEL",
    "task/sdk-1.0.dist-info/RECORD": "sdk/__init__.py,,\n",  # as `pip install --target` leaves it
    "task/sdk/__init__.py": """
        import time
        STARTED = time.time()
        def started(): return STARTED
        class Client:
            def __init__(self, model): self.model, self._id = model, time.time()
            def ask(self, p): return self._id and STARTED
            def close(self): ...
        """,
    "site-packages/app/__init__.py": "",
    "site-packages/app/jobs.py": "from .words import model\ndef job(p): return p + model()",
    "site-packages/app/words.py": "MODEL = '«tiny|huge»'\ndef model(): return MODEL",
    "site-packages/chat.py": """
        import pydantic, threading, uuid
        class Chat(pydantic.BaseModel):
            model: str
            api_key: str
            client: object = pydantic.Field(default_factory=threading.Lock)
            _session = pydantic.PrivateAttr(default_factory=uuid.uuid4)
            def invoke(self, p): return len(self.model)
        """,
}


def in_run(run, text):
    return re.sub(r"«([^|]*)\|([^»]*)»", rf"\{run}", textwrap.dedent(text))


def play(folder, program, run):
    for name, text in (BESIDE | {"main.py": HEAD + textwrap.dedent(program) + TAIL}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(in_run(run, text))
    model, key = in_run(run, "«tiny|huge» hunter-«one|two»").split()
    settings = {"MODEL": model, "OPENAI_API_KEY": key, "PYTHONHASHSEED": str(run)}
    settings |= {"LATER": "huge"} if run == 2 else {}
    command = [sys.executable, "-B", "main.py", model]
    return subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)


def about(folder):
    """All of the file but the results themselves, which may well repeat a setting."""
    with closing(sqlite3.connect(folder / "run.db")) as connection:
        return str(connection.execute("SELECT * FROM about").fetchall())


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_job_is_refused_and_the_change_is_named(change, tmp_path):
    name, program = CHANGES[change]
    assert play(tmp_path, program, 1).startswith("[")
    refusal = play(tmp_path, program, 2)
    named = re.search(r'holds 2 result.* a change to (.*)\. To keep.*"keep".*"rerun"', refusal)
    assert named and name in named[1].split(", "), refusal
    assert not re.search("tiny|huge|hunter", refusal + about(tmp_path))


@pytest.mark.parametrize("resume", RESUMES)
def test_an_ordinary_resume_runs_nothing_again(resume, tmp_path):
    first = play(tmp_path, RESUMES[resume], 1)
    assert len(json.loads(first)) == 2 and play(tmp_path, RESUMES[resume], 2) == first
    assert b"hunter" not in (tmp_path / "run.db").read_bytes()


def test_a_notebook(tmp_path):
    def cell(code):
        reply = client.execute_interactive(code, output_hook=lambda _: None, timeout=60)["content"]
        return reply.get("evalue", reply["status"])

    define = """
import os, runpool
MODEL, seen = "tiny", []
async def ask(p):{}
    seen.append(p)
    return os.path.join(MODEL, p)
"""
    run = "await runpool.map_concurrent(ask, 'ab', checkpoint='run.db')"
    manager, client = start_new_kernel(cwd=tmp_path)
    try:
        assert [cell(each) for each in (define.format(""), run, run)] == ["ok"] * 3
        assert cell(define.format("  # again")) == cell(run) == cell("assert not seen") == "ok"
        assert cell("MODEL = 'huge'") == "ok" and "a change to MODEL." in cell(run)
        assert cell(define.replace("MODEL, p", "p, MODEL").format("")) == "ok"
        assert "a change to the code of ask." in cell(run)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    script = (
        define.format("") + f"import anyio\nasync def main(): {run}\nanyio.run(main)\nprint(seen)"
    )
    (tmp_path / "script.py").write_text(script)  # the same job, moved out of the notebook
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "[]\n"
