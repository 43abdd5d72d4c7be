#!/bin/sh
# Prints the table that embedded.h declares, for the files named. The assembler reads their bytes.
set -eu

echo '#include "base/embedded.h"'
number=0
for path; do
    number=$((number + 1))
    printf '__asm__(".pushsection .rodata\\nembedded_%d: .incbin \\"%s\\"\\n.byte 0\\n.popsection");\n' \
        "$number" "$path"
    printf 'extern const char embedded_%d[] __attribute__((visibility("hidden")));\n' "$number"
done

echo 'const Embedded embedded_files[] = {'
number=0
for path; do
    number=$((number + 1))
    printf '    {"%s", embedded_%d, %d},\n' "$path" "$number" "$(wc -c <"$path")"
done
echo '    {NULL, NULL, 0},'
echo '};'
