# make             out/ingot
# make demo        compiles the digit classifier, classifies samples and shows the plan
# make test        every test that this machine can run; PYTEST_FLAGS='-k name' picks some
# make test-gpu    the tests that need a GPU
# make cliffs      generated operators, ranked by distance from the floor; CLIFFS_FLAGS=--help
# make bench       Ingot beside its peers; BENCH_FLAGS='--help' lists the choices
# make generated   random models against the reference evaluator; GENERATED_FLAGS='--help'
# make compare     what two commits generate for the shipped models; COMPARE_FLAGS='--help'
# make fuzz        fuzzes the readers under sanitizers; FUZZ_FLAGS='--help'
# make lint        formatters, linters and type checks; make format applies the formatters
# make install     into PREFIX; make dist packs the sources
#
# Missing Debian packages and Python modules are installed on the way, and named first.
# INGOT=FILE tests a compiler built elsewhere; PYTHON=FILE uses an interpreter as it is.

VERSION := 0.1.0
PREFIX ?= /usr/local
OUT ?= out
VENV ?= $(OUT)/venv

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes
INCLUDES := -I. -Icompiler -I$(OUT)/gen -D_GNU_SOURCE -DINGOT_VERSION='"$(VERSION)"'
COMPILE = $(CC) -std=c11 -pthread $(INCLUDES) $(CPPFLAGS) $(CFLAGS) -MMD -MP
ZIP := -larchive -lz -lbz2 -llzma -lzstd -lnettle
LIBRARIES := -Wl,-Bstatic -ljansson -lprotobuf-c $(ZIP) -Wl,-Bdynamic -pthread -ldl -lm

files = $(sort $(shell find $1 -type f -name '$2'))

SOURCES := $(call files,compiler lang codegen,*.c)
RUNTIME := $(filter-out runtime/examples/%,$(call files,runtime,*.[ch]))
GENERATED := $(patsubst %.l,$(OUT)/gen/%.c,$(call files,lang,*.l)) \
             $(patsubst %.y,$(OUT)/gen/%.c,$(call files,lang,*.y)) \
             $(patsubst compiler/%.proto,$(OUT)/gen/%.pb-c.c,$(call files,compiler,*.proto))
EMBEDDED := $(sort $(call files,lang/std codegen/kernels,*.*) $(RUNTIME) \
                   $(call files,models,*.ingot) $(call files,models,*.json) \
                   $(filter-out %.c %.h,$(call files,codegen,*.*)))
OBJECTS := $(SOURCES:%.c=$(OUT)/obj/%.o) $(GENERATED:.c=.o) $(OUT)/gen/embedded.o
CLI_OBJECTS := $(filter $(OUT)/obj/compiler/cli/%,$(OBJECTS))
UNIT_TESTS := $(patsubst tests/unit/%.c,$(OUT)/unit/%,$(wildcard tests/unit/*.c))

.PHONY: all objects units demo test test-gpu bench cliffs generated compare fuzz lint format install dist clean FORCE
.DELETE_ON_ERROR:
.SECONDARY: $(GENERATED)

all: $(OUT)/ingot
objects: $(OBJECTS)
units: $(UNIT_TESTS)

clean:
	rm -rf $(OUT)

# The compiler.

$(OUT)/gen/tools:
	@CC='$(CC)' sh .ci/setup compiler
	@mkdir -p $(@D) && touch $@

$(OUT)/ingot: $(CLI_OBJECTS) $(OUT)/libcompiler.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LIBRARIES) -o $@

$(OUT)/libcompiler.a: $(filter-out $(CLI_OBJECTS),$(OBJECTS)) $(OUT)/gen/files
	@rm -f $@
	@$(AR) qcs $@ $(filter %.o,$^)

$(OUT)/obj/%.o: %.c | $(OUT)/gen/tools $(GENERATED)
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(COMPILE) $(WARNINGS) -c $< -o $@

$(OUT)/gen/%.o: $(OUT)/gen/%.c | $(OUT)/gen/tools $(GENERATED)
	@echo "CC $<"
	@$(COMPILE) -c $< -o $@

$(OUT)/gen/lang/%.c: lang/%.l | $(OUT)/gen/tools
	@mkdir -p $(@D)
	flex --header-file=$(@:.c=.h) -o $@ $<

$(OUT)/gen/lang/%.c: lang/%.y | $(OUT)/gen/tools
	@mkdir -p $(@D)
	bison -Wall -Werror --defines=$(@:.c=.h) -o $@ $<

$(OUT)/gen/formats/%.pb-c.c: compiler/formats/%.proto | $(OUT)/gen/tools
	@mkdir -p $(@D)
	protoc-c --proto_path=$(<D) --c_out=$(@D) $<

$(OUT)/gen/embedded.c: compiler/base/embed.sh $(EMBEDDED) $(OUT)/gen/files
	@sh $< $(EMBEDDED) > $@

# Changes when a file comes or goes, which no file's time shows.
$(OUT)/gen/files: FORCE
	@mkdir -p $(@D)
	@echo $(SOURCES) $(EMBEDDED) | cmp -s - $@ || echo $(SOURCES) $(EMBEDDED) > $@

$(OUT)/unit/%: tests/unit/%.c $(OUT)/libcompiler.a
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(COMPILE) $(WARNINGS) $(LDFLAGS) $< $(OUT)/libcompiler.a $(LIBRARIES) -o $@

-include $(OBJECTS:.o=.d) $(UNIT_TESTS:=.d)

# Using it.

ifndef INGOT
INGOT := $(OUT)/ingot
NEEDS_INGOT := compiler
endif

ifndef PYTHON
PYTHON := $(VENV)/bin/python
NEEDS_PYTHON := python
endif

# Tests start Python hundreds of times, so it must keep PyTorch's bytecode.
RUN_PYTHON := env -u MAKEFLAGS -u MAKELEVEL -u PYTHONDONTWRITEBYTECODE \
              INGOT='$(INGOT)' INGOT_OUT='$(OUT)' PYTHONPATH=tests $(PYTHON)
CORES := $(shell nproc)

.PHONY: compiler python

# On every core, unless make was told otherwise.
SUBMAKE = $(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(CORES))

compiler:
	+@$(SUBMAKE) -s all

python:
	@sh .ci/setup python '$(VENV)'

demo: $(NEEDS_INGOT)
	$(INGOT) build models/digits.ingot --weights models/digits.safetensors -o $(OUT)/demo
	$(INGOT) plan models/digits.ingot --weights models/digits.safetensors
	@echo
	@echo "Ten handwritten digits that the model has not seen, 0 to 9 in order:"
	$(OUT)/demo/digits --input models/digits_samples.safetensors

test: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@sh .ci/setup tests
	+@$(SUBMAKE) -s units
	@$(RUN_PYTHON) -m pytest -q -n $(CORES) $(PYTEST_FLAGS)

test-gpu: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@$(RUN_PYTHON) -m pytest -q -n $(CORES) -m gpu --require-gpu $(PYTEST_FLAGS)

bench: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@$(RUN_PYTHON) -m bench $(BENCH_FLAGS)

cliffs: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@$(RUN_PYTHON) -m bench.cliffs $(CLIFFS_FLAGS)

generated: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@$(RUN_PYTHON) -m generator $(GENERATED_FLAGS)

compare: $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@$(RUN_PYTHON) -m compare $(COMPARE_FLAGS)

fuzz: $(OUT)/gen/tools $(NEEDS_INGOT) $(NEEDS_PYTHON)
	@sh .ci/setup fuzz
	@$(RUN_PYTHON) -m fuzz $(FUZZ_FLAGS)

# Keeping it clean.

C_FILES := $(shell find compiler lang codegen runtime tests $(wildcard examples) \
                       -regex '.*\.\(c\|h\|cu\|cuh\|cpp\)')
TIDIED := $(patsubst %.c,$(OUT)/tidy/%,$(SOURCES) $(filter %.c,$(RUNTIME)))
TYPED = $(shell find models runtime tests $(wildcard examples) -name '*.py' ! -name 'test_*')

lint: $(NEEDS_PYTHON)
	@sh .ci/setup lint
	@clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON) -m ruff format --check --quiet .
	$(PYTHON) -m ruff check --quiet .
	@MYPYPATH=tests:runtime/python $(PYTHON) -m mypy $(TYPED)
	+@$(SUBMAKE) -s -k $(TIDIED)

# The analyzer gets a tenth of its usual budget for a function, to keep a CI run short.
TIDY_FLAGS := -Xclang -analyzer-config -Xclang max-nodes=22500

$(OUT)/tidy/%: %.c .clang-tidy $(filter %.h,$(C_FILES)) | $(GENERATED)
	@mkdir -p $(@D)
	@clang-tidy --quiet $< -- -std=c11 $(INCLUDES) $(WARNINGS) $(TIDY_FLAGS) > $@ 2>&1 || { cat $@; exit 1; }

format: $(NEEDS_PYTHON)
	@sh .ci/setup lint
	@clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format --quiet .

# Handing it on.

install: $(NEEDS_INGOT)
	install -D -m 755 $(INGOT) '$(DESTDIR)$(PREFIX)/bin/ingot'
	for file in $(call files,models,*.ingot) models/*.safetensors; do \
	    install -D -m 644 $$file '$(DESTDIR)$(PREFIX)/share/ingot/'$$file || exit; done
	install -d '$(DESTDIR)$(PREFIX)/share/doc/ingot'
	cp -R $(wildcard README.md) docs '$(DESTDIR)$(PREFIX)/share/doc/ingot'

dist:
	@mkdir -p $(OUT)
	git archive --prefix=ingot-$(VERSION)/ -o $(OUT)/ingot-$(VERSION).tar.gz HEAD
