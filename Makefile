# Each target does its own set-up, in .venv and build/. PYTHON names the interpreter to start from;
# its torch is used if it is suitable. ARGS goes to pytest, the benchmark or the packaging check.

PYTHON ?= python3
# nproc would report OMP_NUM_THREADS, which is often 1.
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy

# Each worker of pytest holds a CUDA context, so there are no more than twelve.
WORKERS ?= $(shell echo $$(($(JOBS) < 12 ? $(JOBS) : 12)))

IN_VENV = PATH="$(CURDIR)/.venv/bin:$$PATH$${CUDA_HOME:+:$$CUDA_HOME/bin}"
CPP_SOURCES = $(shell find benchmarks cmake csrc examples tests \
	-name build -prune -o \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' \) -print)

define prepare
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
		echo "Python 3.10 or later is needed. Name one with: make PYTHON=/path/to/python" >&2; \
		exit 1; }
	@$(PYTHON) scripts/prepare_environment.py $(1)
endef

configure = $(IN_VENV) cmake -G Ninja --log-level=NOTICE \
	-DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" $(CMAKE_ARGS)
everything = -DCUDAGRAPH_EXT_TESTS=ON -DCUDAGRAPH_EXT_BENCHMARKS=ON
compile = $(IN_VENV) cmake --build build --parallel $(JOBS)

.PHONY: demo build test benchmark lint tidy check-packaging clean
.NOTPARALLEL:

demo:
	$(call prepare,demo)
	$(configure) -B build
	$(compile) --target python_package
	$(IN_VENV) python examples/demo.py

build:
	$(call prepare)
	$(configure) -B build
	$(compile) --target python_package

# The slow tests are neighbours, so workers take tests one at a time.
test:
	$(call prepare,test)
	$(configure) -B build $(everything)
	$(compile)
	$(IN_VENV) ctest --test-dir build --output-on-failure
	$(IN_VENV) OMP_NUM_THREADS=1 python -m pytest -n $(WORKERS) --maxschedchunk=1 $(ARGS)

benchmark:
	$(call prepare,benchmark)
	$(configure) -B build -DCUDAGRAPH_EXT_BENCHMARKS=ON
	$(compile)
	$(IN_VENV) python -m benchmarks $(ARGS)

lint:
	$(call prepare,lint)
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_SOURCES)
	$(IN_VENV) python -m ruff format --check .
	$(IN_VENV) python -m ruff check .
	$(IN_VENV) python -m mypy

# Apart from `lint` because it takes about as long as a build. It has a build folder of its own
# since clang cannot read GCC's precompiled header, and so that each file must compile alone.
tidy:
	$(call prepare)
	$(configure) -B build/tidy $(everything) -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
		-DCMAKE_UNITY_BUILD=OFF -DCUDAGRAPH_EXT_PACKAGE_DIR="$(CURDIR)/build/tidy/package"
	@printf '%s\n' $(filter-out examples/%,$(filter %.cpp,$(CPP_SOURCES))) | \
		xargs -t -n 1 -P $(JOBS) $(CLANG_TIDY) --quiet -p build/tidy

check-packaging:
	$(call prepare,demo packaging)
	$(IN_VENV) scripts/check_packaging.sh $(ARGS)

clean:
	rm -rf build dist torch_cudagraph_ext/*.so torch_cudagraph_ext/include torch_cudagraph_ext/share
