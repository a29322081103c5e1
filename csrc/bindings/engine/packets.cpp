#include "bindings/engine/call.h"
// After Python's header has been configured.
#include "bindings/engine/gil.h"
#include "bindings/engine/module.h"
#include "bindings/engine/packets.h"

namespace mpicoll {
namespace {

using namespace std::chrono_literals;
using Outcome = PacketCalls::Outcome;

constexpr Tag bare = tags::greeting - 1;

struct Nobody final : Waiter {
    void wake() override {}
} nobody;

template <class Body>
Outcome if_open(PyObject* object, Body body) {
    Context& context = *nb::inst_ptr<Context>(object);
    if (context.closed) return Outcome::closed;
    try {
        const bool over = body(context);
        calls_completed += over;
        return context.closed ? Outcome::closed : over ? Outcome::done : Outcome::waiting;
    } catch (const Fault& fault) {
        set_error(fault);
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    }
    return Outcome::raised;
}

// Most waits are too short to give up the GIL for. `ready` is called under the lock.
template <class Ready>
bool await(Context& context, Ready ready) {
    Runtime& runtime = context.runtime;
    Endpoint& endpoint = *context.group.endpoint;
    {
        const Runtime::Lock held(runtime);
        for (int looks = endpoint.oversubscribed ? 1 : 64; looks; --looks, relax())
            if (ready()) return true;
    }
    const WithoutGil released;
    Engine::Idle idle{};
    return runtime.engine.wait(ready, &endpoint, Clock::now() + 20ms, idle, true);
}

Outcome send(PyObject* object, int peer, const char* data, std::size_t bytes) {
    return if_open(object, [&](Context& context) {
        const Runtime::Lock held(context.runtime);
        Group& group = context.group;
        Link& link = group.link(peer);
        const auto envelope = Envelope::of_data(group.id, bare, bytes, group.rank);
        group.endpoint->send(link.rank, envelope, {{data, bytes}}, nullptr, nobody);
        group.endpoint->flush();
        return link.backlog.empty();
    });
}

Outcome flush(PyObject* object, int peer) {
    return if_open(object, [&](Context& context) {
        Group& group = context.group;
        return await(context, [&] {
            group.endpoint->poll(), group.endpoint->flush();
            return group.link(peer).backlog.empty();
        });
    });
}

Outcome take(PyObject* object, int peer, std::vector<char>& packet) {
    return if_open(object, [&](Context& context) {
        Group& group = context.group;
        const auto taken = [&] {
            Posted posted(nobody, Posted::array);
            group.matcher.post(posted, peer, bare);
            if (!posted.arrival) return group.matcher.cancel(posted), false;
            const Envelope& envelope = posted.arrival->envelope();
            packet.assign(envelope.body(), envelope.body() + envelope.bytes);
            group.endpoint->recycle(*posted.arrival);
            return true;
        };
        bool has = false;  // `Engine::wait` may ask again after a yes.
        return await(context,
                     [&] { return has = has || taken() || (group.endpoint->poll() && taken()); });
    });
}

void reduce(PyObject* reducer, char* total, const char* more, std::size_t bytes) {
    const char* const sources[] = {total, more};
    nb::cast<const Reducer&>(nb::handle(reducer))(total, sources, 2, bytes);
}

PacketCalls calls{send, flush, take, reduce};

}  // namespace

void bind_packets(nb::module_& module) {
    module.attr("packet_calls") = checked(PyCapsule_New(&calls, "packet_calls", nullptr));
}

}  // namespace mpicoll
