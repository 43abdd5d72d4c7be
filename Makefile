CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes
CPPFLAGS += -I. -Icompiler -Iout/gen -D_GNU_SOURCE
SOURCES := $(wildcard compiler/*/*.c lang/*.c codegen/*.c)
OBJECTS := $(SOURCES:%.c=out/obj/%.o)

objects: $(OBJECTS)

out/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) -std=c11 $(CPPFLAGS) $(CFLAGS) $(WARNINGS) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d)
