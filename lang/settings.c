/* config.json as values. What is absent or null is none, which remembers what was asked for. */
#include "lang/interp.h"

static Value section_value(Interp *in, const Config *object, const char *text)
{
    Section *section = arena_new(in->arena, Section);

    *section = (Section){object, text};
    return (Value){VALUE_CONFIG, .section = section};
}

Value settings_root(Interp *in)
{
    return section_value(in, in->options->config, "config");
}

static Value setting_value(Interp *in, const Config *c, const char *text)
{
    switch (c->kind) {
    case CONFIG_BOOL:
        return value_bool(c->boolean);
    case CONFIG_INTEGER:
        return value_int(c->integer);
    case CONFIG_REAL:
        return value_float(c->real);
    case CONFIG_STRING:
        return value_string(c->string);
    case CONFIG_OBJECT:
        return section_value(in, c, text);
    case CONFIG_LIST: {
        Value *items = arena_array(in->arena, Value, c->count);

        for (int i = 0; i < c->count; i++)
            items[i] = setting_value(in, &c->items[i], text);
        return value_list(in, items, c->count);
    }
    default:
        return value_none();
    }
}

Value settings_member(Interp *in, const Section *section, const char *key)
{
    const Config *member = config_member(section->object, key);
    const char *text = arena_format(in->arena, "%s.%.200s", section->text, key);

    interp_charge(in, 16 + (section->object ? section->object->count / 16 : 0));
    if (member)
        return setting_value(in, member, text);
    return (Value){VALUE_NONE,
                   .missing = arena_format(in->arena, "%s is not set%s", text,
                                           section->object ? "" : " (there is no config.json)")};
}
