#include "watch/state.h"

#include <search.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace mpicoll::watch {
namespace {

Word world_group = 0;
int freeing_key = 0;

// Of the ranks in MPI_COMM_WORLD of a communicator's first `count` ranks, or 0 if one of those
// is of another job.
std::uint64_t digest_members(Word handle, int count) {
    std::uint64_t digest = 1;
    Word group = 0;
    mpi.Comm_group(handle, &group);
    for (int rank = 0, in_world; rank < count && digest; ++rank) {
        mpi.Group_translate_ranks(group, 1, &rank, world_group, &in_world);
        digest = in_world < 0 ? 0 : mix(digest, in_world) | 1;
    }
    mpi.Group_free(&group);
    return digest;
}

// How often this has been asked of the key.
int count_uses(std::uint64_t key) {
    struct Uses {
        std::uint64_t key;
        int count;
    };
    static void* tree = nullptr;
    auto* fresh = static_cast<Uses*>(std::malloc(sizeof(Uses)));
    if (!fresh) return 0;
    *fresh = {key, 0};
    const Lock held;
    void* node = tsearch(fresh, &tree, [](const void* left, const void* right) {
        return std::memcmp(left, right, sizeof(Uses::key));
    });
    Uses* found = node ? *static_cast<Uses**>(node) : nullptr;
    if (found != fresh) std::free(fresh);
    return found ? ++found->count : 0;
}

void publish(Word handle, const Comm& made) {
    if (made.probeable)  // Fortran's bindings may free it unseen.
        mpi.notify(handle, freeing_key,
                   [](Word freed, int, void*, void*) { return remove_comm(mpi.handle(freed)), 0; });
    const Lock held;
    std::atomic<Comm*>& first = comms[bucket_of(handle, comm_bits)];
    Comm* comm = first;
    while (comm && comm->handle) comm = comm->next;
    if (!comm) {
        if (!(comm = static_cast<Comm*>(std::calloc(1, sizeof(Comm))))) return;
        comm->next = first, first = comm;
    }
    comm->name = made.name | 1, comm->sort = made.sort, comm->probeable = made.probeable;
    comm->rank = made.rank, comm->size = made.size;
    comm->issued = comm->set_up = comm->history = comm->children[0] = comm->children[1] = 0,
    comm->ignored = comm->erred = false;
    std::memcpy(comm->label, made.label, sizeof made.label);
    comm->handle = handle;
}

void measure(Word handle, Comm& comm) {
    int inter = 0;
    mpi.Comm_test_inter(handle, &inter);
    mpi.Comm_rank(handle, &comm.rank);
    (inter ? mpi.Comm_remote_size : mpi.Comm_size)(handle, &comm.size);
    comm.sort = inter ? Comm::Sort::inter : Comm::Sort::intra;
}

// Such as Dup()#1.Split(0)#2, as Python's calls spell it.
void write_label(Comm& made, const Comm& parent, Call call, int color, int ordinal) {
    const char* maker = signature(call).name + std::strlen("MPI_");
    if (!std::strncmp(maker, "Comm_", 5)) maker += 5;
    char shown[16] = "";
    if (call == Call::Comm_split) std::snprintf(shown, sizeof shown, "%d", color);
    std::snprintf(made.label, sizeof made.label, "%.40s%s%c%.25s(%s)#%d",
                  std::strlen(parent.label) > 40 ? ".." : parent.label, *parent.label ? "." : "",
                  *maker & ~('a' - 'A'), maker + 1, shown, ordinal);
}

void release_thread(void* place) {
    Thread& thread = *static_cast<Thread*>(place);
    const Lock held;
    std::free(thread.published);
    thread.published = nullptr, own_thread = nullptr;
    thread.unblock();
    thread.task = 0;
}

}  // namespace

void add_world() {
    mpi.Comm_group(mpi.world, &world_group);
    Comm made{};
    measure(mpi.world, made), made.name = 1, made.probeable = true;
    publish(mpi.world, made);
    made.name = mix(2, made.rank), made.rank = 0, made.size = 1, made.probeable = false;
    std::strcpy(made.label, "COMM_SELF");
    publish(mpi.self, made);
}

// All ranks of the parent make the same communicators from it, in the same order. So they can name
// them alike without a message. The first rank tells apart those that one call makes.
void add_comm(Word handle, Comm::Sort sort, Comm* parent, Call call, int key) {
    remove_comm(handle);
    if (!parent || parent->erred) return;
    const Signature& maker = signature(call);
    int ordinal = maker.kind == Kind::among_some ? 0 : ++parent->children[maker.has('r')];
    if (handle == mpi.null_comm) return;

    Comm made{};
    made.sort = sort == Comm::Sort::intra ? parent->sort : sort;
    made.rank = parent->rank, made.size = parent->size,
    made.name = mix(mix(parent->name, ordinal), maker.has('r'));
    if ((made.probeable = sort == Comm::Sort::intra && !maker.has('r'))) {
        measure(handle, made);
        if (ordinal) {
            made.name = mix(made.name, digest_members(handle, 1));
        } else {
            const std::uint64_t origin = call == Call::Intercomm_merge ? 0 : parent->name;
            const int known = made.sort == Comm::Sort::inter ? 1 : made.size;
            const std::uint64_t members = digest_members(handle, known);
            if (!members) return;
            made.name = mix(mix(mix(origin, key), made.size), members);
            made.name = mix(made.name, ordinal = count_uses(made.name));
        }
    }
    write_label(made, *parent, call, key, ordinal);
    publish(handle, made);
}

void remove_comm(Word handle) {
    if (Comm* comm = find_comm(handle)) {
        const Lock held;
        comm->handle = 0;
    }
}

// The monitor may be reading the old room, so that is never freed.
Word* Thread::grow(int count) {
    const std::size_t wanted = count < INT32_MAX / 2 ? 2 * count + 14 : count;
    Word* made = static_cast<Word*>(std::calloc(wanted, sizeof(Word)));
    if (made) awaited = made, room = static_cast<int>(wanted);
    return made;
}

Thread* add_thread() {
    static pthread_key_t key;
    const Lock held;
    if (!threads_used && pthread_key_create(&key, release_thread)) return nullptr;
    for (int index = 0; index < most_threads; ++index) {
        Thread& thread = threads[index];
        if (thread.task) continue;
        if (index == threads_used) ++threads_used;
        thread.task = static_cast<int>(syscall(SYS_gettid));
        pthread_setspecific(key, &thread);
        return own_thread = &thread;
    }
    return nullptr;
}

}  // namespace mpicoll::watch
