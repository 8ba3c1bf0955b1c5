# Each target makes its own virtual environment, and needs only Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n 4 --dist worksteal

.PHONY: demo test test-windows lint docs bench redis-server postgres nginx traefik clean
.PRECIOUS: $(VENV)-%/ready

$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --no-compile $(PIP_ARGS) --group $* -e ".[$(EXTRAS)]"
	touch $@

EXTRAS = trio,redis,progress,httpx,httpx2,otel
demo: EXTRAS = progress

# make demo URLS="https://example.com https://example.org"
demo: $(VENV)-demo/ready
	@set -f; $(VENV)-demo/bin/python examples/demo.py $$URLS

# Hundreds of tests start a process, and none should have to compile the package again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)-test/ready redis-server postgres
	$(VENV)-test/bin/python -m pytest $(PYTEST_ARGS)

# The tests that need no server, on Windows' CPython under Wine.
test-windows: export PYTHONDONTWRITEBYTECODE =
test-windows:
	.ci/windows -m pytest @.ci/portable-tests.txt $(PYTEST_ARGS)

lint: $(VENV)-lint/ready
	$(VENV)-lint/bin/ruff check .
	$(VENV)-lint/bin/ruff format --check .
	$(VENV)-lint/bin/mypy --platform linux
	$(VENV)-lint/bin/mypy --platform darwin
	$(VENV)-lint/bin/mypy --platform win32
	$(VENV)-lint/bin/mypy tests/project/typed_usage.py
	$(VENV)-lint/bin/pyright --pythonpath $(VENV)-lint/bin/python

# Builds the manual as a site, in site/. A broken link fails it.
docs: $(VENV)-docs/ready
	$(VENV)-docs/bin/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site

# make bench ONLY="core redis"
bench: $(VENV)-bench/ready redis-server postgres nginx traefik
	$(VENV)-bench/bin/python benchmarks/run.py $(ONLY)

# The one on PATH, else conda-forge's if micromamba is here. Without one, its tests are skipped.
redis-server:
	@command -v redis-server >/dev/null || test -x .tools/redis/bin/redis-server \
		|| ! command -v micromamba >/dev/null \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/redis" -c conda-forge redis-server \
		|| echo "micromamba could not install redis-server"

# Likewise for PostgreSQL, whose programs Debian keeps off PATH.
postgres:
	@command -v postgres >/dev/null || ls /usr/lib/postgresql/*/bin/postgres >/dev/null 2>&1 \
		|| test -x .tools/postgres/bin/postgres || ! command -v micromamba >/dev/null \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/postgres" -c conda-forge postgresql \
		|| echo "micromamba could not install PostgreSQL"

# And for the proxies that two benchmarks need.
nginx traefik:
	@command -v $@ >/dev/null || test -x .tools/$@/bin/$@ || ! command -v micromamba >/dev/null \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/$@" -c conda-forge $@ \
		|| echo "micromamba could not install $@"

clean:
	rm -rf $(VENV)-* .tools dist site
