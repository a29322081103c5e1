/* Compiled code that calls MPI, for test_watch.py. */
#include <mpi.h>
#include <unistd.h>

static MPI_Comm own;
static double x, y;

int rank(void) {
    int found;
    return MPI_Comm_rank(MPI_COMM_WORLD, &found), found;
}

void start(void) { MPI_Init(NULL, NULL); }

/* A communicator of all ranks, in the reverse order, with a long pedigree. */
void prepare(void) {
    MPI_Comm unused, split;
    MPI_Group all;
    MPI_Comm_split(MPI_COMM_WORLD, rank() ? 0 : MPI_UNDEFINED, 0, &unused);
    MPI_Comm_split(MPI_COMM_WORLD, 7, -rank(), &split);
    MPI_Comm_group(split, &all);
    MPI_Comm_create_group(split, all, 0, &own);
    MPI_Comm_free(&split);
}

int handle(void) { return MPI_Comm_c2f(own); }

void barrier(void) { MPI_Barrier(own); }

void sum(void) { MPI_Allreduce(&x, &y, 1, MPI_DOUBLE, MPI_SUM, own); }

void send_to(int dest, int tag) { MPI_Send(&x, 1, MPI_DOUBLE, dest, tag, own); }

void receive_from(int source, int tag) {
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    MPI_Recv_init(&y, 1, MPI_DOUBLE, source, tag, own, &requests[1]);
    MPI_Start(&requests[1]);
    MPI_Waitall(2, requests, statuses);
    MPI_Request_free(&requests[1]);
}

void poll_for(int tag) {
    for (int found = 0; !found; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, tag, own, &found, MPI_STATUS_IGNORE);
}

static void add_slowly(void* in, void* out, int* count, MPI_Datatype* type) { usleep(3000000); }

/* All ranks are in MPI for seconds, in different calls, and yet all is well. */
void reduce_slowly(void) {
    MPI_Op op;
    MPI_Op_create(add_slowly, 1, &op);
    MPI_Reduce(&x, &y, 1, MPI_DOUBLE, op, 0, own);
    MPI_Barrier(own);
}

#ifdef TOOL
int MPI_Barrier(MPI_Comm comm) { return write(1, "the tool saw a barrier\n", 23), PMPI_Barrier(comm); }
#endif
