# make             out/ingot
# make demo        compiles the digit classifier, classifies samples and shows the plan
# make test        every test that this machine can run; PYTEST_FLAGS='-k name' picks some
# make test-gpu    the tests that need a GPU
# make bench       Ingot beside its peers; BENCH_FLAGS='--help' lists the choices
# make lint        formatters, linters and type checks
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
LIBRARIES := -Wl,-Bstatic -ljansson -lprotobuf-c -Wl,-Bdynamic -pthread -ldl -lm

SOURCES := $(wildcard compiler/*/*.c lang/*.c codegen/*.c)
PROTOS := $(wildcard compiler/formats/*.proto)
GENERATED := $(patsubst lang/%.l,$(OUT)/gen/lang/%.c,$(wildcard lang/*.l)) \
             $(patsubst lang/%.y,$(OUT)/gen/lang/%.c,$(wildcard lang/*.y)) \
             $(PROTOS:compiler/%.proto=$(OUT)/gen/%.pb-c.c)
EMBEDDED := $(sort $(wildcard lang/std/* codegen/*/*.* runtime/*.[ch]) \
                   $(filter-out %.c %.h,$(wildcard codegen/*.*)))
OBJECTS := $(SOURCES:%.c=$(OUT)/obj/%.o) $(GENERATED:.c=.o) $(OUT)/gen/embedded.o
CLI_OBJECTS := $(filter $(OUT)/obj/compiler/cli/%,$(OBJECTS))
UNIT_TESTS := $(patsubst tests/unit/%.c,$(OUT)/unit/%,$(wildcard tests/unit/*.c))

.PHONY: all objects units clean FORCE
.DELETE_ON_ERROR:
.SECONDARY: $(GENERATED)

all: $(OUT)/ingot
objects: $(OBJECTS)
units: $(UNIT_TESTS)

clean:
	rm -rf $(OUT)

# The compiler.

$(OUT)/ingot: $(CLI_OBJECTS) $(OUT)/libcompiler.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LIBRARIES) -o $@

$(OUT)/libcompiler.a: $(filter-out $(CLI_OBJECTS),$(OBJECTS)) $(OUT)/gen/files
	@rm -f $@
	@$(AR) qcs $@ $(filter %.o,$^)

$(OUT)/obj/%.o: %.c | $(GENERATED)
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(COMPILE) $(WARNINGS) -c $< -o $@

$(OUT)/gen/%.o: $(OUT)/gen/%.c | $(GENERATED)
	@echo "CC $<"
	@$(COMPILE) -c $< -o $@

$(OUT)/gen/lang/%.c: lang/%.l
	@mkdir -p $(@D)
	flex --header-file=$(@:.c=.h) -o $@ $<

$(OUT)/gen/lang/%.c: lang/%.y
	@mkdir -p $(@D)
	bison -Wall -Werror --defines=$(@:.c=.h) -o $@ $<

$(OUT)/gen/formats/%.pb-c.c: compiler/formats/%.proto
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
