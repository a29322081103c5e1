#include "kernels/copy/array.h"

#include <algorithm>
#include <numeric>

namespace mpicoll {

void Array::get_strides(Index* into) const {
    Index step = itemsize;
    for (int axis = ndim - 1; axis >= 0; step *= shape[axis--])
        into[axis] = strides ? strides[axis] : step;
}

Array Array::sliced(int axis, Index start, Index stop, Bump& bump) const {
    if (stop - start == shape[axis]) return *this;
    Array part = *this;
    Index *lengths = bump.take<Index>(2 * ndim), *steps = lengths + ndim;
    get_strides(steps);
    part.count = 1;
    bool contiguous = !strides;
    for (int each = 0; each < ndim; ++each) {
        part.count *= lengths[each] = each == axis ? stop - start : shape[each];
        contiguous &= each >= axis || shape[each] == 1;
    }
    if (chain)
        part.chain = bump.make<Chain>(
            Chain{chain->runs, chain->starts, chain->count, chain->skipped + start});
    else if (part.count) part.data += start * steps[axis];
    part.shape = lengths;
    part.strides = contiguous ? nullptr : steps;
    return part;
}

bool same_elements(const Array& a, const Array& b) {
    if (a.data != b.data || a.ndim != b.ndim || a.itemsize != b.itemsize) return false;
    if ((a.format ? a.format->dtype : 0) != (b.format ? b.format->dtype : 0)) return false;
    Index ours[most_axes], theirs[most_axes];
    a.get_strides(ours), b.get_strides(theirs);
    for (int axis = 0; axis < a.ndim; ++axis) {
        if (a.shape[axis] != b.shape[axis]) return false;
        if (a.shape[axis] > 1 && ours[axis] != theirs[axis]) return false;
    }
    return true;
}

Bounds::Bounds(const Array& array) : low(array.data), high(array.data) {
    if (!array.strides) {
        high += array.count * array.itemsize;
        return;
    }
    for (int axis = 0; axis < array.ndim; ++axis) {
        const Index reach = (array.shape[axis] - 1) * array.strides[axis];
        (reach < 0 ? low : high) += reach;
    }
    high += array.itemsize;
}

// Beyond their bounds, this tells apart the columns of a matrix and the fields of records.
bool may_overlap(const Array& a, const Array& b) {
    if (!a.count || !b.count) return false;
    const Bounds first(a), second(b);
    if (first.high <= second.low || second.high <= first.low) return false;
    if (!a.strides || !b.strides) return true;
    Index period = 0;
    for (const Array* array : {&a, &b})
        for (int axis = 0; axis < array->ndim; ++axis)
            if (array->shape[axis] > 1) period = std::gcd(period, array->strides[axis]);
    if (!period) return true;
    const std::size_t apart = ((b.data - a.data) % period + period) % period;
    return apart < a.itemsize || apart + b.itemsize > static_cast<std::size_t>(period);
}

}  // namespace mpicoll
