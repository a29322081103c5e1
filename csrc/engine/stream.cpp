#include "engine/stream.h"

#include <algorithm>

namespace mpicoll {
namespace {

// Copies a box between a view and flat memory that starts at byte `at` of the view and is no longer
// than `bytes`, and gives its length. Any range is covered by 2 * ndim + 1 such boxes.
std::size_t transfer_box(const View& view, char* data, std::size_t at, char* flat,
                         std::size_t bytes, bool writing, Stores stores) {
    const int ndim = static_cast<int>(view.shape.size());
    std::ptrdiff_t shape[most_axes], flat_strides[most_axes];
    const std::size_t within = at % view.run;
    std::size_t index = at / view.run, length = view.run;
    int first = ndim;
    bool growing = within == 0 && bytes >= view.run;
    for (int axis = ndim - 1; axis >= 0; --axis) {
        const std::size_t extent = view.shape[axis], position = index % extent;
        index /= extent;
        data += static_cast<std::ptrdiff_t>(position) * view.strides[axis];
        if (!growing) continue;
        const std::size_t count = std::min(extent - position, bytes / length);
        first = axis;
        shape[axis] = count;
        flat_strides[axis] = length;
        length *= count;
        growing = count == extent;
    }
    if (first == ndim) {
        length = std::min(bytes, view.run - within);
        if (writing) copy_run(data + within, flat, length, stores);
        else copy_run(flat, data + within, length, stores);
        return length;
    }
    const std::ptrdiff_t *ours = view.strides.data() + first, *theirs = flat_strides + first;
    if (writing)
        copy_box({data, flat, ours, theirs, shape + first, ndim - first, view.run}, stores);
    else copy_box({flat, data, theirs, ours, shape + first, ndim - first, view.run}, stores);
    return length;
}

}  // namespace

View::View(char* data, int ndim, const std::ptrdiff_t* extents, const std::ptrdiff_t* steps,
           std::size_t itemsize)
    : data(data), bytes(itemsize), run(itemsize) {
    for (int axis = ndim - 1; axis >= 0; --axis) {
        bytes *= extents[axis];
        if (extents[axis] == 1) continue;
        if (shape.empty() && steps[axis] == static_cast<std::ptrdiff_t>(run)) {
            run *= extents[axis];
        } else if (!shape.empty() && steps[axis] == shape.back() * strides.back()) {
            shape.back() *= extents[axis];
        } else {
            shape.push_back(extents[axis]);
            strides.push_back(steps[axis]);
        }
    }
    std::reverse(shape.begin(), shape.end());
    std::reverse(strides.begin(), strides.end());
}

Stream::Stream(const Views& views, std::ptrdiff_t shift) : shift_(shift) {
    for (const View& view : views) bytes_ += view.bytes;
    if (views.size() == 1 && views[0].shape.empty()) data_ = views[0].data + shift;
    else view_ = views.data();
}

void Stream::transfer(char* flat, std::size_t bytes, bool writing, Stores stores) {
    if (!view_) {
        if (writing) copy_run(data_ + at_, flat, bytes, stores);
        else copy_run(flat, data_ + at_, bytes, stores);
        at_ += bytes;
        return;
    }
    while (bytes) {
        while (at_ == view_->bytes) ++view_, at_ = 0;
        const std::size_t moved =
            transfer_box(*view_, view_->data + shift_, at_, flat,
                         std::min(bytes, view_->bytes - at_), writing, stores);
        at_ += moved;
        flat += moved;
        bytes -= moved;
    }
}

}  // namespace mpicoll
