/* Exact packing, by depth-first search from the bottom of memory upwards.
 *
 * Any placement can be lowered until each piece rests on another or on the ground, so only such
 * placements are searched. Every unplaced piece has a least offset, and a section's *floor* is the
 * least among its pieces. Where floors form a valley, nothing can come to lie below a piece that is
 * on the floor: either it goes there, or it rests on some neighbour that is still unplaced. A
 * branch ends when what remains of a section no longer fits above its floor.
 *
 * Three things make this fast. Stretches of time that no unplaced piece joins are solved apart.
 * The search turns first to the sections where it has failed most. And it restarts often, with the
 * pieces in another order, keeping those counts. The bound on sections and the splitting follow
 * Moffitt's MiniMalloc (ASPLOS 2023). */
#include "base/checked.h"
#include "plan/puzzle.h"

#include <string.h>

enum {
    MOST_PIECES = 32768,       /* bounds the depth of recursion */
    WINDOW = 512,              /* sections that one choice looks at, once it has found a valley */
    FAILS_PER_RUN = 100,       /* times Luby's sequence */
    ROUND = 2 * RANKING_COUNT, /* runs: each ranking, aiming at the goal and above it */
};

/* Each failure counts for this much more than the one before, so that old ones fade. */
static const double BUMP_GROWTH = 1.01;

static const int64_t NEVER = INT64_MAX / 2;

/* At its least offset, a piece either rests on something placed or would hover. */
typedef enum { RESTING, HOVERING, PLACED } Stance;

typedef struct {
    int64_t *place, value;
} Change;

typedef struct {
    Arena *arena;
    const Puzzle *puzzle;
    Lists alive;  /* the pieces of each section */
    int *started; /* the number of pieces that start before each section */
    int64_t capacity;

    /* The state, which changes only through `set`. */
    int64_t *least, *stance;   /* of each piece */
    int64_t *floor, *unplaced; /* of each section; the latter in bytes */
    int64_t *joining;          /* the unplaced pieces in both a section and the one before */
    List(Change) trail;

    int *options;       /* scratch for `choose` */
    double *preference; /* of each piece */
    double *failures;   /* of each section */
    double bump;
    int64_t steps, fails_left;
    uint64_t random;
} Search;

static void set(Search *s, int64_t *place, int64_t value)
{
    list_push(s->arena, &s->trail, (Change){place, *place});
    *place = value;
}

static void undo(Search *s, int mark)
{
    s->steps -= 4 * (int64_t)(s->trail.count - mark);
    while (s->trail.count > mark) {
        const Change change = s->trail.items[--s->trail.count];

        *change.place = change.value;
    }
}

static bool gave_up(const Search *s)
{
    return s->steps <= 0 || s->fails_left <= 0;
}

/* Counts a failure against a section, and returns false. */
static bool blame(Search *s, int section)
{
    s->failures[section] += s->bump;
    s->bump *= BUMP_GROWTH;
    if (s->bump > 1e50) {
        for (int t = 0; t < s->puzzle->sections; t++)
            s->failures[t] /= s->bump;
        s->bump = 1;
    }
    s->fails_left--;
    return false;
}

/* Brings the floors of sections [first, end) up to date; only those below `top` can have risen. */
static bool raise_floors(Search *s, int first, int end, int64_t top)
{
    s->steps -= end - first;
    for (int t = first; t < end; t++) {
        int64_t floor = NEVER;
        int i = s->alive.starts[t];

        if (s->floor[t] >= top)
            continue;
        for (; i < s->alive.starts[t + 1] && floor > s->floor[t]; i++) {
            const int piece = s->alive.items[i];

            floor = min64(floor, s->stance[piece] == PLACED ? NEVER : s->least[piece]);
        }
        s->steps -= i - s->alive.starts[t];
        if (floor == s->floor[t])
            continue;
        set(s, &s->floor[t], floor);
        if (s->unplaced[t] && floor + s->unplaced[t] > s->capacity)
            return blame(s, t);
    }
    return true;
}

static bool place(Search *s, int index)
{
    const Puzzle *p = s->puzzle;
    const Piece *piece = &p->pieces[index];
    const int64_t top = s->least[index] + piece->size;
    int first = piece->first, end = piece->end;

    set(s, &s->stance[index], PLACED);
    for (int t = piece->first; t < piece->end; t++) {
        set(s, &s->unplaced[t], s->unplaced[t] - piece->size);
        if (t > piece->first)
            set(s, &s->joining[t], s->joining[t] - 1);
    }
    s->steps -= p->neighbours.starts[index + 1] - p->neighbours.starts[index];
    for (int i = p->neighbours.starts[index]; i < p->neighbours.starts[index + 1]; i++) {
        const int other = p->neighbours.items[i];

        if (s->stance[other] == PLACED || s->least[other] > top)
            continue;
        set(s, &s->least[other], top);
        if (s->stance[other] != RESTING)
            set(s, &s->stance[other], RESTING);
        first = (int)min64(first, p->pieces[other].first);
        end = (int)max64(end, p->pieces[other].end);
    }
    return raise_floors(s, first, end, top);
}

/* Decides that a piece rests on an unplaced neighbour. That is pointless if it fits below them all.
 */
static bool postpone(Search *s, int index, int section)
{
    const Puzzle *p = s->puzzle;
    const Piece *piece = &p->pieces[index];
    int64_t lowest_top = NEVER, lowest_base = NEVER;

    s->steps -= p->neighbours.starts[index + 1] - p->neighbours.starts[index];
    for (int i = p->neighbours.starts[index]; i < p->neighbours.starts[index + 1]; i++) {
        const int other = p->neighbours.items[i];

        if (s->stance[other] != PLACED) {
            lowest_base = min64(lowest_base, s->least[other]);
            lowest_top = min64(lowest_top, s->least[other] + p->pieces[other].size);
        }
    }
    if (lowest_base >= s->least[index] + piece->size || lowest_top + piece->size > s->capacity)
        return blame(s, section);
    set(s, &s->least[index], lowest_top);
    set(s, &s->stance[index], HOVERING);
    return raise_floors(s, piece->first, piece->end, lowest_top);
}

static bool is_on_floor(const Search *s, int piece, int section)
{
    return s->stance[piece] != PLACED && s->least[piece] == s->floor[section];
}

/* Counts the pieces on the floor of each section of the valley [first, end). */
static void count_options(Search *s, int first, int end)
{
    memset(s->options + first, 0, (size_t)(end - first + 1) * sizeof(int));
    s->steps -= s->started[end] - s->started[first] + 3 * (end - first);
    for (int i = s->started[first]; i < s->started[end]; i++)
        if (is_on_floor(s, i, first) && s->stance[i] == RESTING) {
            s->options[s->puzzle->pieces[i].first]++;
            s->options[s->puzzle->pieces[i].end]--;
        }
    for (int t = first + 1; t < end; t++)
        s->options[t] += s->options[t - 1];
}

/* The section in a valley of [first, end) that is likeliest to fail: the one with the most
 * failures for each way of covering its floor. Where there is slack, leaving a gap is one way. */
static int choose_section(Search *s, int first, int end)
{
    double best_score = -1;
    int best = -1;

    for (int left = first, right; left < end && (best < 0 || left - first < WINDOW); left = right) {
        const int64_t floor = s->floor[left];

        for (right = left + 1; right < end && s->floor[right] == floor;)
            right++;
        s->steps -= right - left;
        if ((left > first && s->floor[left - 1] < floor) ||
            (right < end && s->floor[right] < floor))
            continue;
        count_options(s, left, right);
        for (int t = left; t < right; t++) {
            const bool has_slack = floor + s->unplaced[t] < s->capacity;
            const double score = (s->failures[t] + s->bump) / (s->options[t] + has_slack + 0.01);

            if (score > best_score) {
                best_score = score;
                best = t;
            }
        }
    }
    return best;
}

/* The piece on a section's floor to decide next. One that hovers needs no choice, so it is first.
 */
static int choose_piece(Search *s, int section)
{
    int best = -1;

    s->steps -= s->alive.starts[section + 1] - s->alive.starts[section];
    for (int i = s->alive.starts[section]; i < s->alive.starts[section + 1]; i++) {
        const int piece = s->alive.items[i];

        if (!is_on_floor(s, piece, section))
            continue;
        if (s->stance[piece] == HOVERING)
            return piece;
        if (best < 0 || s->preference[piece] > s->preference[best])
            best = piece;
    }
    return best;
}

static bool solve(Search *s, int first, int end);

/* Solves [first, end), which may have come apart inside `placed`. */
static bool solve_parts(Search *s, int first, int end, const Piece *placed)
{
    for (int t = placed->first + 1; t < placed->end; t++)
        if (!s->joining[t]) {
            if (!solve(s, first, t))
                return false;
            first = t;
        }
    return solve(s, first, end);
}

/* Places every piece of sections [first, end), which unplaced pieces join. On failure the caller
 * undoes the changes. */
static bool solve(Search *s, int first, int end)
{
    if (!s->unplaced[first])
        return true;
    while (!gave_up(s)) {
        const int section = choose_section(s, first, end);
        const int piece = choose_piece(s, section);
        const int mark = s->trail.count;

        if (s->stance[piece] == RESTING && place(s, piece) &&
            solve_parts(s, first, end, &s->puzzle->pieces[piece]))
            return true;
        undo(s, mark);
        if (gave_up(s) || !postpone(s, piece, section))
            return false;
    }
    return false;
}

static Search search_create(Arena *a, const Puzzle *p)
{
    Search s = {
        .arena = a,
        .puzzle = p,
        .alive.starts = arena_array(a, int, p->sections + 1),
        .started = arena_array(a, int, p->sections + 1),
        .least = arena_array(a, int64_t, p->count),
        .stance = arena_array(a, int64_t, p->count),
        .floor = arena_array(a, int64_t, p->sections),
        .unplaced = arena_array(a, int64_t, p->sections),
        .joining = arena_array(a, int64_t, p->sections),
        .options = arena_array(a, int, p->sections + 1),
        .preference = arena_array(a, double, p->count),
        .failures = arena_array(a, double, p->sections),
        .bump = 1,
        .random = 1,
    };

    for (int i = 0; i < p->count; i++) {
        s.started[p->pieces[i].first + 1] = i + 1;
        for (int t = p->pieces[i].first; t < p->pieces[i].end; t++) {
            s.alive.starts[t]++;
            s.unplaced[t] += p->pieces[i].size;
            s.joining[t] += t > p->pieces[i].first;
        }
    }
    for (int t = 0; t < p->sections; t++)
        s.alive.starts[t + 1] += s.alive.starts[t];
    s.alive.items = arena_array(a, int, s.alive.starts[p->sections]);
    for (int i = 0; i < p->count; i++)
        for (int t = p->pieces[i].first; t < p->pieces[i].end; t++)
            s.alive.items[--s.alive.starts[t]] = i;
    return s;
}

/* In [0, 1), from Knuth's linear congruential generator. */
static double next_random(Search *s)
{
    s->random = s->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (double)(s->random >> 11) * 0x1p-53;
}

static void shuffle(Search *s, const int *ranked, bool noisy)
{
    s->steps -= 4 * (int64_t)s->puzzle->count;
    for (int i = 0; i < s->puzzle->count; i++)
        s->preference[ranked[i]] = -(i + 1) * (noisy ? 1 + next_random(s) : 1);
}

/* 1, 1, 2, 1, 1, 2, 4, ...: Luby's restart lengths, for `run` from 1. */
static int64_t luby(int64_t run)
{
    for (;;) {
        const int64_t half = INT64_C(1) << (63 - __builtin_clzll((uint64_t)run));

        if (run == 2 * half - 1)
            return half;
        run -= half - 1;
    }
}

/* Every other run aims between the goal and the best height, so there is progress when the goal is
 * too hard. A run that ends without giving up proves its capacity too small. */
void solve_exactly(Puzzle *p, int64_t goal, int64_t *steps)
{
    if (p->height <= goal || p->count > MOST_PIECES || *steps <= 0)
        return;

    Arena *a = arena_create();
    Search s = search_create(a, p);
    const int *ranked[RANKING_COUNT];

    for (Ranking r = 0; r < RANKING_COUNT; r++)
        ranked[r] = puzzle_rank(a, p, r);
    s.steps = *steps;
    for (int64_t run = 0; s.steps > 0 && p->height > goal; run++) {
        const double share = run % 2 ? 1 - next_random(&s) * next_random(&s) : 0;

        s.capacity = goal + (int64_t)((double)(p->height - 1 - goal) * share);
        s.fails_left = FAILS_PER_RUN * luby(run / ROUND + 1);
        shuffle(&s, ranked[run % RANKING_COUNT], run >= ROUND);
        if (solve(&s, 0, p->sections))
            puzzle_offer(p, s.least);
        else if (!gave_up(&s))
            goal = s.capacity + 1;
        undo(&s, 0);
    }
    *steps = s.steps;
    arena_free(a);
}
