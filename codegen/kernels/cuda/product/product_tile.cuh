// Which tile of a product a block computes.
#pragma once

#include "epilogue.cuh"
#include "extent.cuh"

// Tiles are numbered down bands of a few rows of tiles, so that those that run together share both
// operands in L2.
template <class K, int height = K::tile_m, int tallest_band = 8>
struct ProductTile {
    using Index = typename K::Index;
    static constexpr unsigned across = (K::n + K::tile_n - 1) / K::tile_n;

    Index batch, row, column;

    INGOT_DEVICE explicit ProductTile(unsigned index)
    {
        constexpr unsigned down = (K::m + height - 1) / height;
        constexpr unsigned band = down < tallest_band ? down : tallest_band;

        batch = K::batches == 1 ? 0 : index / (down * across);
        index -= batch * down * across;

        const unsigned top = index / (band * across) * band, within = index % (band * across);
        const bool whole = down % band == 0 || top + band <= down;
        constexpr unsigned rest = down % band ? down % band : band;
        row = Index(top + (whole ? within % band : within % rest)) * height;
        column = Index(whole ? within / band : within / rest) * K::tile_n;
    }

    // How many are needed.
    static INGOT_DEVICE unsigned count(const K &k)
    {
        return needed_batches(k, unsigned(K::batches)) * needed_down(k) * across;
    }

    // Likewise numbered, but among the needed tiles alone. Where their rows are limited, batches
    // vary fastest.
    INGOT_DEVICE ProductTile(const K &k, unsigned index)
    {
        if constexpr (limits_rows<K>) {
            constexpr unsigned band = tallest_band;

            batch = index % K::batches;
            index /= K::batches;

            const unsigned top = index / (band * across) * band, within = index % (band * across);
            const unsigned rest = needed_down(k) - top;
            const unsigned place = band == 1 || rest >= band ? within / band : within / rest;
            row = Index(top + within - place * min(rest, band)) * height;
            column = Index(place) * K::tile_n;
        } else {
            *this = ProductTile(index);
        }
    }

    static INGOT_DEVICE unsigned needed_down(const K &k)
    {
        return (needed_rows(k, unsigned(k.m)) + height - 1) / height;
    }

    // Whether a row of the tile is one of the operand's. Copies that bypass L1 must leave out the
    // others: were they all to read the last row, the whole grid would queue for one line of L2.
    template <bool is_a>
    INGOT_DEVICE bool has_row(int i) const
    {
        if constexpr (is_a)
            return K::m % K::tile_m == 0 || row + i < K::m;
        else
            return K::n % K::tile_n == 0 || column + i < K::n;
    }

    // Rows of the operands, the last standing in for those past the end.
    INGOT_DEVICE Index a_row(int i) const
    {
        return K::m % K::tile_m ? min(row + i, Index(K::m - 1)) : row + i;
    }
    INGOT_DEVICE Index b_row(int i) const
    {
        return K::n % K::tile_n ? min(column + i, Index(K::n - 1)) : column + i;
    }

    template <bool is_a>
    INGOT_DEVICE auto address(const K &k, int i, Index chunk) const
    {
        if constexpr (is_a)
            return k.a_address(batch, a_row(i), chunk);
        else
            return k.b_address(batch, b_row(i), chunk);
    }
};
