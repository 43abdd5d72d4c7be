// Barriers in shared memory, and asynchronous copies. A copy spoils its destination when it starts
// and fills it only when something waits for it.
#include "state.h"

#include <cstring>
#include <utility>

namespace machine
{

// ---- mbarrier. ----

static Mbarrier &barrier_at(uint32_t address)
{
    require_sm90("an mbarrier");
    Block &block = block_at(address);
    const auto found = block.mbarriers.find(address);
    if (found == block.mbarriers.end())
        fail("the mbarrier at %#x is not initialised", address);
    return found->second;
}

static void update(Mbarrier &b, int arrivals, int bytes)
{
    b.pending -= arrivals;
    b.bytes += bytes;
    if (b.pending < 0)
        fail("too many arrivals in one phase of an mbarrier (%d bytes outstanding)", b.bytes);
    if (std::abs(b.bytes) >= 1 << 20)
        fail("an mbarrier cannot count %d bytes", b.bytes);
    if (b.pending || b.bytes)
        return;
    b.pending = b.arrivals;
    b.phase++;
    wake(b.sleepers);
}

void send(uint32_t barrier, int bytes, Action land)
{
    Mbarrier &b = barrier_at(barrier);
    b.inbound.push_back([=, &b] {
        land();
        update(b, 0, -bytes);
    });
    wake(b.sleepers);
}

void mbarrier_init(uint32_t barrier, int arrivals)
{
    std::memset(local_pointer(barrier, 8, 8), POISON, 8);
    if (arrivals < 1 || arrivals >= 1 << 20)
        fail("an mbarrier cannot count %d arrivals", arrivals);
    Mbarrier &b = self->block->mbarriers[barrier] = Mbarrier{};
    b.arrivals = b.pending = arrivals;
}

void mbarrier_arrive(uint32_t barrier, int expected_bytes)
{
    update(barrier_at(barrier), 1, expected_bytes);
}

void mbarrier_wait(uint32_t barrier, int parity)
{
    if (*reinterpret_cast<uint64_t *>(local_pointer(barrier, 8, 8)) != ~uint64_t(0))
        fail("the mbarrier at %#x has been overwritten", barrier);
    if (parity & ~1)
        fail("%d is not a parity", parity);
    Mbarrier &b = barrier_at(barrier);
    while (b.phase % 2 == parity) {
        if (b.inbound.empty()) {
            sleep_on(b.sleepers, "an mbarrier");
            continue;
        }
        b.inbound.front()();
        b.inbound.pop_front();
    }
}

// ---- Copies by threads. ----

void cp_async(uint32_t to, const void *from, int bytes, bool valid)
{
    char *place = local_pointer(to, bytes, bytes);
    if (valid)
        check_global(from, bytes, bytes, false);
    std::memset(place, POISON, bytes);
    note_write(*self->block, place, bytes, nullptr);
    self->copies.open.push_back(
        [=] { valid ? std::memcpy(place, from, bytes) : std::memset(place, 0, bytes); });
}

void cp_async_arrive(uint32_t barrier)
{
    Mbarrier &b = barrier_at(barrier);
    b.inbound.push_back([copies = std::exchange(self->copies.open, {}), &b] {
        for (const Action &land : copies)
            land();
        update(b, 1, 0);
    });
    wake(b.sleepers);
}

void cp_async_commit()
{
    self->copies.commit();
}

void cp_async_wait(int pending)
{
    self->copies.finish(pending);
}

void store_async(uint32_t remote, const void *value, int bytes, uint32_t barrier)
{
    if (remote >> 24 != barrier >> 24)
        fail("an asynchronous store and its mbarrier are in different blocks");
    char *place = shared_pointer(remote, bytes, bytes);
    std::array<char, 16> held;
    std::memcpy(held.data(), value, bytes);
    std::memset(place, POISON, bytes);
    send(barrier, bytes, [=] { std::memcpy(place, held.data(), bytes); });
}

// ---- The copy engine. ----

static void check_bulk_size(int bytes)
{
    require_sm90("a bulk copy");
    if (bytes <= 0 || bytes % 16)
        fail("a bulk copy of %d bytes", bytes);
}

void bulk_load(uint32_t to, const void *from, int bytes, uint32_t barrier)
{
    check_bulk_size(bytes);
    check_global(from, bytes, 16, false);
    char *place = local_pointer(to, bytes, 16);
    std::memset(place, POISON, bytes);
    note_write(*self->block, place, bytes, nullptr);
    send(barrier, bytes, [=] { std::memcpy(place, from, bytes); });
}

void bulk_store(void *to, uint32_t from, int bytes)
{
    check_bulk_size(bytes);
    check_global(to, bytes, 16, true);
    const char *place = local_pointer(from, bytes, 16);
    check_fenced(*self->block, place, bytes);
    self->stores.open.push_back([=] { std::memcpy(to, place, bytes); });
}

void bulk_prefetch(const void *from, int bytes)
{
    check_bulk_size(bytes);
    if (uintptr_t(from) % 16 || !is_allocated(from, bytes))
        fail("a bulk prefetch of %d bytes at %p", bytes, from);
}

void bulk_commit()
{
    self->stores.commit();
}

void bulk_wait(int pending)
{
    self->stores.finish(pending);
}

} // namespace machine
