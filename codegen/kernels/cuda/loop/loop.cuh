// All trips of a loop. A team of slices runs on one block, or on a cluster.
//
// Where nothing but products mixes distant elements, as in an LSTM, the blocks of a cluster are
// `parts`: runs of 16 elements of every local and phase are dealt to them, as a product's tiles
// are. They exchange only the products' factors. Otherwise each block has all the team's locals,
// and repeats every phase but the products, whose results they exchange.
//
// All blocks come to the same end of the loop. Teams never wait for each other.
#pragma once

#include "block.cuh"
#include "loop_product.cuh"
#include "scalar.h"
#include "team.cuh"

// A block's place in its team.
template <class K>
struct Crew {
    using Kernel = K;
    using Blocks = Team<K::cluster>;

    static constexpr int warps = K::threads / 32;
    static constexpr int span_teams = (K::span + K::group - 1) / K::group;

    int rank, warp, lane;
    int first_slice, last_slice; // a team that is not full repeats its last slice
    char *locals;

    INGOT_DEVICE explicit Crew(const K &k)
        : rank(Blocks::rank()), warp(warp_index<K>()), lane(thread_index<K>() % 32)
    {
        const int team = Blocks::index(), span_start = team / span_teams * K::span;

        first_slice = span_start + team % span_teams * K::group;
        last_slice = span_start + K::span - 1;
        if constexpr (K::on_chip)
            locals = shared_memory();
        else
            locals = static_cast<char *>(k.workspace) + int64_t(team) * K::local_bytes;
    }

    // Whether this block makes stores to arguments.
    INGOT_DEVICE bool leads() const { return K::parts > 1 || rank == 0; }

    template <class T>
    INGOT_DEVICE T *whole(int64_t offset_bytes) const
    {
        return reinterpret_cast<T *>(locals + offset_bytes);
    }

    template <class T>
    INGOT_DEVICE Dealt<T, K::parts> local(int64_t offset_bytes) const
    {
        return {whole<T>(offset_bytes)};
    }

    // Of the block's element `i`, in the whole.
    INGOT_DEVICE int index_of(unsigned i) const
    {
        return K::parts > 1 ? (i / 16 * K::parts + rank) * 16 + i % 16 : i;
    }

    // Calls f(slice, member, chunk) for one of the block's items, if it has `chunks` of each slice.
    template <unsigned chunks, class F, class... Rest>
    INGOT_DEVICE void visit(unsigned item, F f, Rest... rest) const
    {
        const int member = K::group > 1 ? item / chunks : 0, slice = first_slice + member;

        f(K::span % K::group && slice > last_slice ? last_slice : slice, member,
          index_of(item - member * chunks), rest...);
    }

    // Each thread takes an item in each round, whose number `f` gets last.
    template <unsigned chunks, class F>
    INGOT_DEVICE void each(F f) const
    {
        constexpr unsigned count = K::group * chunks / K::parts;
        constexpr int rounds = (count + K::threads - 1) / K::threads;

#pragma unroll 4
        for (int round = 0; round < rounds; round++) {
            const unsigned item = round * K::threads + thread_index<K>();

            if (count % K::threads == 0 || item < count)
                visit<chunks / K::parts>(item, f, round);
        }
    }

    template <unsigned chunks, class F>
    INGOT_DEVICE void each_by_warps(F f) const
    {
        for (unsigned item = warp; item < K::group * chunks; item += warps)
            visit<chunks>(item, f);
    }

    // Every lane gets the combination of term(step) over all steps.
    template <int steps, class T, class Term, class Combine>
    INGOT_DEVICE T fold(T total, Term term, Combine combine) const
    {
#pragma unroll 4
        for (int step = lane; step < steps; step += 32)
            total = combine(total, term(step));
#pragma unroll
        for (int mask = 16; mask; mask /= 2)
            total = combine(total, shuffle_xor(total, mask));
        return shuffle(total, 0);
    }
};

template <class K>
__device__ void loop(const K &k)
{
    grid_trigger();

    const Crew<K> crew(k);
    typename K::template Products<Crew<K>> products;

    k.load(crew, products);
    Crew<K>::Blocks::sync();
    grid_wait();

    const int trips = k.trips();
    int trip = 0;

    k.start(crew, trip);
    for (; trip < trips && k.going(crew, trip); trip++)
        k.make_trip(crew, trip, products);
    if constexpr (K::cluster > 1)
        Crew<K>::Blocks::sync();
    if (!crew.leads())
        return;
    k.end(crew, trip);
    for (; K::skips && trip < K::bound; trip++)
        k.skip(crew, trip);
}
