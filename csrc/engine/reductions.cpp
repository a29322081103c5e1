#include "engine/reductions.h"

namespace mpicoll {
namespace {

// Up to this many bytes in all, it is quicker for a rank to read everything than to share the work.
constexpr std::size_t whole_up_to = 64 << 10;

// Each rank that wants the result folds all of it.
void plan_whole(Node& node, Job& job, const Reducer& reducer, Span x, char* out, int root,
                const std::vector<const char*>& inputs) {
    const bool rings = inputs.empty() && node.size > 1;
    const bool cast = root == everyone && node.size > 2, swapping = root == everyone;
    if (rings && root != node.rank) {
        const int peer = swapping ? 1 - node.rank : root;
        job.send(cast ? node.cast() : node.to(peer, swapping), {x.data, x.bytes});
    }
    if (!out) return;
    Combine& combine = job.combine(reducer, x.bytes);
    for (int p = 0; p < node.size; ++p) {
        if (p == node.rank) combine.sources.emplace_back(x.data);
        else if (!rings) combine.sources.emplace_back(inputs[p]);
        else combine.sources.emplace_back(cast ? node.cast_of(p) : node.from(p, swapping));
    }
    combine.outs.push_back(out);
    combine.behind_send = rings && root == everyone && out == x.data;
}

// Each rank folds one share and hands it on. A root takes no share: it has all the rest to receive.
// In place this is safe, because a share comes back only after its owner has read it.
void plan_shares(Node& node, Job& job, const Reducer& reducer, Span x, char* out, int root,
                 const InArenas& arenas) {
    const bool rings = arenas.inputs.empty(), written_in_place = !arenas.outputs.empty();
    const int owners = node.size - (root != everyone);
    const auto share_of = [&](int rank) -> std::size_t {
        const int index = rank - (root != everyone && rank > root);
        if (rank == root) return 0;
        return share_start(x.bytes, index + 1, owners) - share_start(x.bytes, index, owners);
    };
    const auto swapping = [&](int peer) { return share_of(peer) == share_of(node.rank); };
    for (int owner = 0, index = 0; owner < node.size; ++owner) {
        if (owner == root) continue;
        const std::size_t start = share_start(x.bytes, index++, owners), bytes = share_of(owner);
        if (owner != node.rank) {
            if (rings) job.send(node.to(owner, swapping(owner)), {x.data + start, bytes});
            if (!out || written_in_place) continue;
            Reader& ring = root == everyone ? node.cast_of(owner) : node.from(owner);
            job.receive(ring, {out + start, bytes});
            continue;
        }
        Combine& combine = job.combine(reducer, bytes);
        for (int p = 0; p < node.size; ++p) {
            if (p == node.rank) combine.sources.emplace_back(x.data + start);
            else if (rings) combine.sources.emplace_back(node.from(p, swapping(p)));
            else combine.sources.emplace_back(arenas.inputs[p] + start);
        }
        if (out) combine.outs.push_back(out + start);
        if (!written_in_place) combine.forward = root == everyone ? &node.cast() : &node.to(root);
        for (int p = 0; written_in_place && p < node.size; ++p)
            if (p != node.rank) combine.outs.push_back(arenas.outputs[p] + start);
    }
}

}  // namespace

void plan_reduce(Node& node, Job& job, const Reducer& reducer, Span x, char* out, int root,
                 const InArenas& arenas) {
    job.begin(x.bytes);
    // Two ranks send each other as many bytes either way, and the whole takes one phase less.
    bool whole = node.size <= 2 || x.bytes * node.size <= whole_up_to;
    // Shares are the only safe way to overwrite an input that peers read, and need no ring at all
    // if the outputs lie in arenas too.
    const bool in_place = !arenas.inputs.empty() && arenas.any_in_place;
    if (in_place || !arenas.outputs.empty()) whole = false;
    if (whole) plan_whole(node, job, reducer, x, out, root, arenas.inputs);
    else plan_shares(node, job, reducer, x, out, root, arenas);
}

void plan_reduce_scatter(Node& node, Job& job, const Reducer& reducer,
                         const std::vector<Span>& pieces, char* out,
                         const std::vector<const char*>& inputs) {
    job.begin(pieces[node.rank].bytes);
    Combine& combine = job.combine(reducer, pieces[node.rank].bytes);
    combine.outs.push_back(out);
    for (int p = 0; p < node.size; ++p) {
        if (p == node.rank) {
            combine.sources.emplace_back(pieces[p].data);
        } else if (inputs.empty()) {
            const bool swapping = pieces[p].bytes == pieces[node.rank].bytes;
            combine.sources.emplace_back(node.from(p, swapping));
            job.send(node.to(p, swapping), {pieces[p].data, pieces[p].bytes});
        } else {
            combine.sources.emplace_back(inputs[p]);
        }
    }
}

// The prefix flows up a chain of ranks, which all work at once on different steps of it.
void plan_scan(Node& node, Job& job, const Reducer& reducer, Span x, char* out, bool exclusive) {
    job.begin(x.bytes);
    const bool last = node.rank == node.size - 1;
    if (node.rank == 0) {
        if (!last) job.send(node.to(1), {x.data, x.bytes});
        if (!exclusive) job.copy(out, x.data, x.bytes);
    } else if (last && exclusive) {
        job.receive(node.from(node.rank - 1), {out, x.bytes});
    } else {
        Combine& combine = job.combine(reducer, x.bytes);
        combine.sources = {node.from(node.rank - 1), x.data};
        combine.outs.push_back(out);
        combine.forward = last ? nullptr : &node.to(node.rank + 1);
        combine.exclusive = exclusive;
    }
}

}  // namespace mpicoll
