/* Reads a digit from C.
 *
 *     ingot build models/digits.ingot --weights models/digits.safetensors -D B=1 -o out/digits
 *     export PKG_CONFIG_PATH=$PWD/out/digits
 *     cc runtime/examples/digits.c $(pkg-config --cflags --libs digits) -o out/read
 *     out/read
 */
#include "digits.h"

#include <stdio.h>

/* clang-format off */
static const char picture[] = "  ##### "
                              "     ## "
                              "    ##  "
                              "  ##### "
                              "   ##   "
                              "   ##   "
                              "  ##    "
                              "  ##    ";
/* clang-format on */

int main(void)
{
    uint8_t pixels[8 * 8];
    int64_t digit;
    float confidence;
    digits *model;

    for (int i = 0; i < 8 * 8; i++)
        pixels[i] = picture[i] == '#' ? 16 : 0;

    /* After a failed create the model is NULL, which both calls below accept. */
    ingot_status status = digits_create(NULL, &model);

    if (status == INGOT_OK)
        status = digits_classify(model, pixels, &digit, &confidence);
    if (status == INGOT_OK)
        printf("%d, with confidence %.2f\n", (int)digit, confidence);
    else
        fprintf(stderr, "%s\n", digits_error(model));
    digits_destroy(model);
    return status != INGOT_OK;
}
