// Streams, events, captures and graphs.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "driver.hpp"

namespace rig {
namespace {
using Clock = std::chrono::steady_clock;
// When some work ended. An empty one counts as long past.
using Mark = std::shared_future<Clock::time_point>;
using Task = std::packaged_task<Clock::time_point()>;
enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };
constexpr unsigned EXTERNAL = 1;

struct Event;
struct Node;
using Nodes = std::vector<Node*>;

struct Node {
  Nodes after;
  Work work;
  Event *waits = nullptr, *records = nullptr;
};

struct Graph {
  std::list<Node> nodes;
};

struct Executable {
  std::vector<Node> nodes;  // each behind those that it comes after
  Mark last;
};

struct Stream;

struct Capture {
  uint64_t id;
  int mode;
  Stream* origin;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = new Graph;
  bool invalid = false, ended = false;
};

struct Stream {
  int device;
  bool blocking, destroyed = false, urgent = false;
  std::deque<Task> queue{};
  std::condition_variable changed{};
  Mark last{};
  std::shared_ptr<Capture> capture{};
  Nodes frontier{};
};

struct Event {
  int device;
  bool timed, destroyed = false;
  Mark mark{};
  std::shared_ptr<Capture> capture{};
  Nodes frontier{};
};

std::mutex mutex;
auto& streams = immortal<std::set<Stream*>>();
Stream* defaults[MAX_DEVICES];
thread_local int capture_mode = GLOBAL;

void wait(const Mark& mark) {
  if (mark.valid()) mark.wait();
}

int query(const Mark& mark) {
  return mark.valid() && mark.wait_for(Clock::duration(0)) != std::future_status::ready ? NOT_READY : SUCCESS;
}

Task task(std::vector<Mark> after, Work work) {
  // The marks are let go, or each task would keep all the earlier ones alive.
  return Task([after = std::move(after), work = std::move(work)]() mutable {
    for (const Mark& mark : std::exchange(after, {})) wait(mark);
    if (work) std::exchange(work, {})();
    return Clock::now();
  });
}

void serve(Stream* stream) {
  for (Lock lock(mutex);; lock.lock()) {
    stream->changed.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    Task next = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    next();
  }
  Lock lock(mutex);
  streams.erase(stream);
}

Stream* make_stream(bool blocking) {
  auto* stream = new Stream{current, blocking};
  streams.insert(stream);
  std::thread(serve, stream).detach();
  return stream;
}

int spoil(Capture& capture, Status status, const char* why) { return capture.invalid = true, refuse(status, why); }

// Turns a handle into a live stream; 0, 1 and 2 name the current device's default one.
int resolve(Stream*& stream) {
  if (uintptr_t(stream) > 2)
    return streams.count(stream) && !stream->destroyed ? SUCCESS : refuse(INVALID_HANDLE, "there is no such stream");
  TRY(need_context());
  for (Stream* other : streams)
    if (other->capture && other->blocking && other->device == current)
      return spoil(*other->capture, CAPTURE_IMPLICIT, "the default stream would wait for one that is capturing");
  stream = defaults[current] = defaults[current] ?: make_stream(true);
  return SUCCESS;
}

int resolve_here(Stream*& stream) {
  TRY(need_context() ?: resolve(stream));
  return stream->device == current ? SUCCESS : refuse(INVALID_HANDLE, "the stream is not the current device's");
}

int check(Event* event) {
  return event && !event->destroyed ? SUCCESS : refuse(INVALID_HANDLE, "there is no such event");
}

void push(Stream* stream, Work work, std::vector<Mark> after = {}) {
  Stream* standard = defaults[stream->device];
  for (Stream* other : streams)
    if (other->device == stream->device && other->blocking && stream->blocking &&
        (stream == standard) != (other == standard))
      after.push_back(other->last);
  stream->last = stream->queue.emplace_back(task(std::move(after), std::move(work))).get_future();
  stream->changed.notify_one();
}

int add_captured(Stream* stream, Node node) {
  if (stream->capture->invalid) return CAPTURE_INVALIDATED;
  node.after = stream->frontier;
  return stream->frontier = {&stream->capture->graph->nodes.emplace_back(std::move(node))}, SUCCESS;
}

int enqueue(Stream* stream, Work work, bool then_wait) {
  Lock turn(freeing), lock(mutex);
  turn.unlock();
  TRY(resolve_here(stream));
  if (stream->capture) return add_captured(stream, {{}, std::move(work)});
  push(stream, std::move(work));
  Mark mark = stream->last;
  lock.unlock();
  if (then_wait) wait(mark);
  return SUCCESS;
}

void merge(Nodes& into, const Nodes& more) {
  for (Node* node : more)
    if (!std::count(into.begin(), into.end(), node)) into.push_back(node);
}

// Appends to `order` the nodes and all that they come after, earliest first. False if there is a cycle.
bool sort(const Nodes& nodes, std::map<Node*, bool>& done, Nodes& order) {
  for (Node* node : nodes) {
    if (done.emplace(node, false).second && sort(node->after, done, order)) done[node] = true, order.push_back(node);
    if (!done[node]) return false;
  }
  return true;
}

int mark_of(Stream* stream, Mark& mark) {
  TRY(unsafe_in_capture());
  Lock lock(mutex);
  TRY(resolve(stream));
  if (stream->capture) return spoil(*stream->capture, CAPTURE_UNSUPPORTED, "a capturing stream has no progress");
  return mark = stream->last, SUCCESS;
}

int mark_of(Event* event, Mark& mark) {
  TRY(unsafe_in_capture());
  Lock lock(mutex);
  TRY(check(event));
  if (event->capture) return spoil(*event->capture, CAPTURED_EVENT, "the event was last recorded in a capture");
  return mark = event->mark, SUCCESS;
}

int add_node(Node** node, Graph* graph, Node** after, size_t count, Node content) {
  Lock lock(mutex);
  TRY(check(content.waits ?: content.records));
  content.after.assign(after, after + count);
  return *node = &graph->nodes.emplace_back(std::move(content)), SUCCESS;
}
}  // namespace

std::mutex freeing;

bool is_urgent(void* stream) { return uintptr_t(stream) > 2 && static_cast<Stream*>(stream)->urgent; }

int submit(void* stream, Work work) { return enqueue(static_cast<Stream*>(stream), std::move(work), false); }
int submit_and_wait(void* stream, Work work) { return enqueue(static_cast<Stream*>(stream), std::move(work), true); }

int unsafe_in_capture() {
  Lock lock(mutex);
  for (Stream* stream : streams) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == RELAXED || capture_mode == RELAXED) continue;
    if (capture->thread == std::this_thread::get_id() || (capture->mode == GLOBAL && capture_mode == GLOBAL))
      return spoil(*capture, CAPTURE_UNSUPPORTED, "the call is illegal during a capture, outside the relaxed mode");
  }
  return SUCCESS;
}

int wait_for_device() {
  TRY(need_context() ?: unsafe_in_capture());
  std::vector<Mark> marks;
  Lock lock(mutex);
  for (Stream* stream : streams)
    if (stream->device == current) marks.push_back(stream->last);
  lock.unlock();
  return std::for_each(marks.begin(), marks.end(), wait), SUCCESS;
}

API cuCtxSynchronize() { return wait_for_device(); }

API cuStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
  TRY(need_context());
  Lock lock(mutex);
  return *stream = make_stream(!(flags & 1)), (*stream)->urgent = priority < 0, SUCCESS;
}

API cuStreamCreate(Stream** stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

API cuStreamDestroy_v2(Stream* stream) {
  Lock lock(mutex);
  TRY(uintptr_t(stream) > 2 ? resolve(stream) : INVALID_HANDLE);
  return stream->destroyed = true, stream->changed.notify_one(), SUCCESS;
}

API cuStreamQuery(Stream* stream) {
  Mark mark;
  return mark_of(stream, mark) ?: query(mark);
}

API cuStreamSynchronize(Stream* stream) {
  Mark mark;
  return mark_of(stream, mark) ?: (wait(mark), SUCCESS);
}

API cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return submit(stream, [=] { function(data); });
}

API cuStreamWaitValue32_v2(Stream* stream, uint32_t* word, uint32_t value, unsigned how) {
  if (how > 1 || !is_reachable(uintptr_t(word), sizeof *word)) return refuse(INVALID_VALUE, "the word is out of reach");
  return submit(stream, [=] {
    for (int32_t ahead; ahead = __atomic_load_n(word, __ATOMIC_ACQUIRE) - value, how ? ahead != 0 : ahead < 0;)
      usleep(50);
  });
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  Lock lock(mutex);
  TRY(resolve(stream) ?: check(event));
  if (flags & EXTERNAL) return stream->capture ? add_captured(stream, {{}, {}, event}) : ILLEGAL_STATE;
  if (!event->capture && !stream->capture) return push(stream, {}, {event->mark}), SUCCESS;
  if (!event->capture)
    return event->mark.valid() ? spoil(*stream->capture, CAPTURE_ISOLATION, "the event is from outside the capture")
                               : 0;
  if (event->capture->ended) return refuse(INVALID_VALUE, "the event was last recorded in a capture that has ended");
  if (stream == defaults[stream->device]) return spoil(*event->capture, CAPTURE_IMPLICIT, "the default stream joins");
  if (stream->capture && stream->capture != event->capture)
    return spoil(*stream->capture, CAPTURE_MERGE, "two captures");
  return stream->capture = event->capture, merge(stream->frontier, event->frontier), SUCCESS;
}

API cuEventCreate(Event** event, unsigned flags) { return *event = new Event{current, !(flags & 2)}, need_context(); }

API cuEventDestroy_v2(Event* event) {
  Lock lock(mutex);
  return check(event) ?: (event->destroyed = true, SUCCESS);
}

API cuEventRecordWithFlags(Event* event, Stream* stream, unsigned flags) {
  Lock lock(mutex);
  TRY(resolve(stream) ?: check(event));
  if (event->device != stream->device) return refuse(INVALID_HANDLE, "the event and the stream differ in device");
  if (flags & EXTERNAL) return stream->capture ? add_captured(stream, {{}, {}, nullptr, event}) : ILLEGAL_STATE;
  event->capture = stream->capture, event->frontier = stream->frontier;
  if (!stream->capture) push(stream, {}), event->mark = stream->last;
  return SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) { return cuEventRecordWithFlags(event, stream, 0); }

API cuEventQuery(Event* event) {
  Mark mark;
  return mark_of(event, mark) ?: query(mark);
}

API cuEventSynchronize(Event* event) {
  Mark mark;
  return mark_of(event, mark) ?: (wait(mark), SUCCESS);
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  Mark from, to;
  TRY(mark_of(start, from) ?: mark_of(end, to) ?: query(from) ?: query(to));
  if (!start->timed || !end->timed || !from.valid() || !to.valid()) return INVALID_HANDLE;
  return *milliseconds = std::chrono::duration<float, std::milli>(to.get() - from.get()).count(), SUCCESS;
}

API cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
  static uint64_t captures;
  Lock lock(mutex);
  TRY(uintptr_t(stream) > 2 ? resolve(stream) : refuse(CAPTURE_UNSUPPORTED, "the default stream cannot capture"));
  if (stream->capture) return ILLEGAL_STATE;
  return stream->capture.reset(new Capture{++captures, mode, stream}), SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
  Lock lock(mutex);
  TRY(resolve(stream));
  auto capture = stream->capture;
  if (!capture || capture->origin != stream) return capture ? CAPTURE_UNMATCHED : ILLEGAL_STATE;
  if (capture->mode != RELAXED && capture->thread != std::this_thread::get_id()) return CAPTURE_WRONG_THREAD;
  std::map<Node*, bool> joined;
  Nodes order;
  sort(stream->frontier, joined, order);
  int status = capture->invalid ? CAPTURE_INVALIDATED : SUCCESS;
  for (Stream* member : streams) {
    if (member->capture != capture) continue;
    for (Node* node : std::exchange(member->frontier, {}))
      if (!status && !joined.count(node)) status = refuse(CAPTURE_UNJOINED, "a stream has not rejoined the capture");
    member->capture.reset();
  }
  capture->ended = true;
  return *graph = status ? nullptr : capture->graph, status;
}

API cuStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph, Node*** last, size_t* count) {
  Lock lock(mutex);
  TRY(resolve(stream));
  *status = !stream->capture ? 0 : stream->capture->invalid ? 2 : 1;
  if (*status != 1) return SUCCESS;
  if (id) *id = stream->capture->id;
  if (graph) *graph = stream->capture->graph;
  if (last) *last = stream->frontier.data();
  if (count) *count = stream->frontier.size();
  return SUCCESS;
}

API cuStreamUpdateCaptureDependencies(Stream* stream, Node** nodes, size_t count, unsigned set) {
  Lock lock(mutex);
  TRY(resolve(stream) ?: stream->capture ? SUCCESS : ILLEGAL_STATE);
  Nodes given(nodes, nodes + count);
  if (set) stream->frontier.clear();
  return merge(stream->frontier, given), SUCCESS;
}

API cuGraphAddEventWaitNode(Node** node, Graph* graph, Node** after, size_t count, Event* event) {
  return add_node(node, graph, after, count, {{}, {}, event});
}

API cuGraphAddEventRecordNode(Node** node, Graph* graph, Node** after, size_t count, Event* event) {
  return add_node(node, graph, after, count, {{}, {}, nullptr, event});
}

API cuGraphAddDependencies(Graph*, Node** from, Node** to, size_t count) {
  for (Lock lock(mutex); count--; from++, to++) {
    Nodes& after = (*to)->after;
    if (std::count(after.begin(), after.end(), *from)) return refuse(INVALID_VALUE, "the edge exists already");
    after.push_back(*from);
  }
  return SUCCESS;
}

API cuGraphRemoveDependencies(Graph*, Node** from, Node** to, size_t count) {
  for (Lock lock(mutex); count--; from++, to++)
    if (!std::erase((*to)->after, *from)) return refuse(INVALID_VALUE, "there is no such edge");
  return SUCCESS;
}

API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
API cuGraphExecDestroy(Executable* executable) { return delete executable, SUCCESS; }

API cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t) {
  Nodes all, order;
  std::map<Node*, bool> done;
  for (Node& node : graph->nodes) all.push_back(&node);
  if (!sort(all, done, order) || order.size() != all.size()) return refuse(INVALID_VALUE, "a cycle or a foreign node");
  *executable = new Executable{std::vector<Node>(order.size()), {}};
  std::map<Node*, Node*> copies;
  for (Node* copy = (*executable)->nodes.data(); Node* node : order) {
    *copy = *node;
    for (Node*& earlier : copy->after) earlier = copies[earlier];
    copies[node] = copy++;
  }
  return SUCCESS;
}

// Event nodes take effect in the order of launches. Each chain of nodes runs on a thread of its own.
API cuGraphLaunch(Executable* executable, Stream* stream) {
  Lock turn(freeing), lock(mutex);
  TRY(resolve_here(stream));
  if (stream->capture) return spoil(*stream->capture, CAPTURE_UNSUPPORTED, "a graph is launched in a capture");
  for (Node& node : executable->nodes)
    if (node.waits || node.records) TRY(check(node.waits ?: node.records));
  auto chains = std::make_shared<std::list<std::vector<Task>>>();
  std::map<Node*, std::vector<Task>*> chain_ending_at;
  std::map<Node*, Mark> marks;
  for (Node& node : executable->nodes) {
    std::vector<Task>* chain = nullptr;
    std::vector<Mark> after{node.waits ? node.waits->mark : Mark()};
    for (Node* earlier : node.after) {
      after.push_back(marks[earlier]);
      if (!chain) std::swap(chain, chain_ending_at[earlier]);
    }
    chain = chain_ending_at[&node] = chain ?: &chains->emplace_back();
    marks[&node] = chain->emplace_back(task(after, node.work)).get_future();
    if (node.records) node.records->mark = marks[&node], node.records->capture.reset();
  }
  auto run = [chains] {
    std::vector<std::jthread> threads;
    for (auto& chain : *chains)
      threads.emplace_back([&chain] {
        for (Task& next : chain) next();
      });
  };
  push(stream, run, {executable->last});
  return executable->last = stream->last, SUCCESS;
}
}  // namespace rig
