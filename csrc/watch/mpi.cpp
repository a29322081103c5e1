#include "watch/mpi.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdio>
#include <cstring>

namespace mpicoll::watch {

Mpi mpi;

namespace {

constexpr const char* mark_of_mpi = "PMPI_Comm_dup";

// A symbol of a loaded file, or of those that it needs.
void* find_in(const char* file, const char* name) {
    void* library = file && *file ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    if (!library) return nullptr;
    void* found = dlsym(library, name);
    dlclose(library);
    return found;
}

const char* file_of(const void* address) {
    Dl_info info;
    return address && dladdr(address, &info) ? info.dli_fname : nullptr;
}

// The loader is locked while it lists its files, so they are opened one at a time afterwards.
const char* loaded_file(int index) {
    struct Search {
        int index;
        const char* file;
    } search{index, nullptr};
    dl_iterate_phdr(
        [](dl_phdr_info* info, std::size_t, void* data) {
            Search& wanted = *static_cast<Search*>(data);
            if (!wanted.index--) wanted.file = info->dlpi_name;
            return int{wanted.file != nullptr};
        },
        &search);
    return search.file;
}

// Python loads MPI for its extensions alone, where the global search does not look.
void* find_in_mpi(const char* name) {
    static const char* library = nullptr;
    if (void* found = dlsym(RTLD_NEXT, name)) return found;
    for (int index = 0; !library && loaded_file(index); ++index)
        library = file_of(find_in(loaded_file(index), mark_of_mpi));
    return find_in(library, name);
}

Word address_of(const char* name) { return reinterpret_cast<Word>(find_in_mpi(name)); }

bool mentions(const dl_phdr_info& file, const char* name) {
    const char* strings = nullptr;
    std::size_t bytes = 0;
    for (const ElfW(Phdr)* part = file.dlpi_phdr; part < file.dlpi_phdr + file.dlpi_phnum; ++part) {
        if (part->p_type != PT_DYNAMIC) continue;
        auto* entry = reinterpret_cast<const ElfW(Dyn)*>(file.dlpi_addr + part->p_vaddr);
        for (; entry->d_tag != DT_NULL; ++entry) {
            const Word value = entry->d_un.d_val;
            if (entry->d_tag == DT_STRSZ) bytes = value;
            if (entry->d_tag == DT_STRTAB)  // Not every loader has relocated it.
                strings =
                    reinterpret_cast<char*>(value + (value < file.dlpi_addr) * file.dlpi_addr);
        }
    }
    return strings && memmem(strings, bytes, name, std::strlen(name) + 1);
}

bool has_standard_abi() {
    int major = -1, minor;
    if (const Word ask = address_of("PMPI_Abi_get_version"))
        reinterpret_cast<int (*)(int*, int*)>(ask)(&major, &minor);
    return major == 1;
}

bool descends_from_mpich() {
    static char version[8192 + 1];
    int length;
    if (const Word ask = address_of("PMPI_Get_library_version"))
        reinterpret_cast<int (*)(char*, int*)>(ask)(version, &length);
    return std::strstr(version, "MPICH") || std::strstr(version, "MVAPICH") ||
           std::strstr(version, "Intel(R) MPI");
}

bool choose_constants(Mpi& m) {
    m.mask = UINTPTR_MAX;
    if (has_standard_abi()) {
        m.world = 0x101, m.self = 0x102, m.null_comm = 0x100, m.null_request = 0x180;
        m.byte = 0x247, m.bitwise_and = 0x28, m.errors_return = 0x143;
        m.any_source = -1, m.any_tag = -2, m.proc_null = -3, m.multiple = 4096;
    } else if ((m.world = address_of("ompi_mpi_comm_world"))) {
        m.self = address_of("ompi_mpi_comm_self"), m.null_comm = address_of("ompi_mpi_comm_null");
        m.null_request = address_of("ompi_request_null"), m.byte = address_of("ompi_mpi_byte");
        m.bitwise_and = address_of("ompi_mpi_op_band");
        m.errors_return = address_of("ompi_mpi_errors_return");
        m.any_source = -1, m.any_tag = -1, m.proc_null = -2, m.multiple = 3, m.is_open_mpi = true;
    } else if (descends_from_mpich()) {
        m.world = 0x44000000, m.self = 0x44000001, m.null_comm = 0x04000000;
        m.null_request = 0x2c000000, m.byte = 0x4c00010d, m.bitwise_and = 0x58000006;
        m.errors_return = 0x54000001, m.mask = UINT32_MAX, m.source_field = 2;
        m.any_source = -2, m.any_tag = -1, m.proc_null = -1, m.multiple = 3;
    }
    return m.world;
}

}  // namespace

void* find_next(const char* name, const void* caller) {
    void* found = dlsym(RTLD_NEXT, name);
    if (const char* file = file_of(caller); !found && file != file_of(&mpi))
        found = find_in(file, name);
    if (!found) found = find_in_mpi(name);
    dlerror();  // The program is not to see the failed searches.
    return found;
}

void* find_next(Call call, bool large, const void* caller) {
    char name[64];
    std::snprintf(name, sizeof name, "%s%s", signature(call).name, large ? "_c" : "");
    return find_next(name, caller);
}

bool is_backed_by_mpi(const void* function) {
    const char* file = file_of(function);
    // A tool need not be linked to MPI, but it is preloaded.
    const bool is_global = file == file_of(dlsym(RTLD_NEXT, "MPI_Init"));
    return is_global ? find_in_mpi(mark_of_mpi) : find_in(file, mark_of_mpi);
}

// The loader asks while it relocates, when no file may be opened. So their symbols' names are read.
bool has_large_counts() {
    static unsigned long long files_seen = 0;
    static bool found = false;
    unsigned long long files = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* info, std::size_t, void* data) {
            *static_cast<unsigned long long*>(data) = info->dlpi_adds;
            if (found || info->dlpi_adds == files_seen) return 1;
            return int{found = mentions(*info, "PMPI_Send_c")};
        },
        &files);
    files_seen = files;
    return found;
}

bool Mpi::load() {
    bool whole = choose_constants(*this);
#define LOAD(name) \
    whole &= (name = reinterpret_cast<decltype(name)>(find_in_mpi("PMPI_" #name))) != nullptr
    LOAD(Query_thread), LOAD(Abort), LOAD(Comm_rank), LOAD(Comm_size), LOAD(Comm_remote_size);
    LOAD(Comm_test_inter), LOAD(Comm_get_name), LOAD(Comm_dup), LOAD(Comm_free);
    LOAD(Comm_set_errhandler), LOAD(Comm_create_keyval), LOAD(Comm_set_attr), LOAD(Comm_group);
    LOAD(Group_translate_ranks), LOAD(Group_free), LOAD(Allreduce), LOAD(Barrier), LOAD(Ibarrier);
    LOAD(Issend), LOAD(Iprobe), LOAD(Get_count), LOAD(Recv), LOAD(Test);
#undef LOAD
    dlerror();
    return whole;
}

void Mpi::notify(Word comm, int& key, Callback deleted) const {
    int (*never_copy)(Word, int, void*, void*, void*, int*) =
        [](Word, int, void*, void*, void*, int* copied) { return *copied = 0; };
    if (!key) Comm_create_keyval(reinterpret_cast<void*>(never_copy), deleted, &key, nullptr);
    Comm_set_attr(comm, key, nullptr);
}

}  // namespace mpicoll::watch
