PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-pyav lint docs browser

demo: .venv/.core
	$(BIN)/robofeed demo

# The tests start many processes. Where Python writes no bytecode, each would compile the source anew.
test: .venv/.dev browser
	$(BIN)/python -m compileall -q cli collate datamodules demo episodes formats pipeline storage transforms viewer
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Before version 17, PyAV converts colours in another way.
test-pyav: .venv/.dev
	for version in 15 16; do \
	  $(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/av$$version "av==$$version.*" && \
	  PYTHONPATH=$(CURDIR)/build/av$$version $(BIN)/pytest --quiet tests/storage/test_video.py || exit 1; \
	done

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

# The API's pages need the packages in a folder with the name that they are installed under.
docs: .venv/.dev
	mkdir -p build/source/robofeed
	ln -sf $(addprefix ../../../,collate datamodules episodes formats pipeline storage transforms) build/source/robofeed
	$(BIN)/mkdocs build --strict

# The viewer's tests drive Chromium. It is installed where that needs no password, else they skip.
browser:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null || { \
	  sudo=$$([ "$$(id -u)" = 0 ] || echo sudo -n); \
	  command -v apt-get && $$sudo apt-get -qq update && \
	  $$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium; \
	} >/dev/null 2>&1 || echo "Chromium could not be installed, so the viewer's browser tests will skip."

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[all]'
	# s3fs pins botocore. Left to find moto a boto3 that fits, pip searches for very long.
	$(BIN)/python -m pip install boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')
	$(BIN)/python -m pip install --editable '.[all,dev]'
	# Tests compare with its resizing. Its own pins would hold NumPy at version 1.
	$(BIN)/python -m pip install --no-deps openpi-client
	touch $@ .venv/.core
