/* What loopback TCP needs for each call without any library: two processes on two cores, spinning on one socket.
 * A collective's floor is the fewest exchanges that move its bytes, and the additions. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "floor.h"

static int peer;
static float work[CHUNK];

static size_t moved(ssize_t bytes) {
  expect(bytes > 0 || (bytes < 0 && errno == EAGAIN), "the connection");
  return bytes > 0 ? bytes : 0;
}

/* Sends `out` floats while it receives `in` floats. */
static void trade(const float *from, size_t out, float *to, size_t in) {
  for (size_t sent = 0, got = 0; sent < out * 4 || got < in * 4;) {
    if (sent < out * 4) sent += moved(send(peer, (const char *)from + sent, out * 4 - sent, MSG_DONTWAIT));
    if (got < in * 4) got += moved(recv(peer, (char *)to + got, in * 4 - got, MSG_DONTWAIT));
  }
}

static void pass(int from, size_t floats) { trade(source, me == from ? floats : 0, dest, me == from ? 0 : floats); }
static void meet(void) { trade(work, 1, work + 1, 1); }

/* Between two processes, trading everything moves no more than reducing a half each. */
static void sum(int sends, int adds) {
  EACH_CHUNK(count) trade(source + at, sends * n, work, adds * n), add(dest + at, source + at, work, adds * n);
}

/* Small writes need no message each, only their address. */
static void stream(size_t floats) { EACH_CHUNK(floats) trade(work, me ? 0 : n, work, me ? n : 0); }

static int run(long times) {
  CALL("ping-pong put-signal", pass(0, count), pass(1, count))
  CALL("p add", stream(4 * times), pass(1, 1), i = times)
  CALL("put strided-put fetch-add swap compare-swap", pass(0, count), pass(1, 1))
  CALL("g get strided-get", pass(0, 1), pass(1, count))
  CALL("put-nbi get-nbi", if (WINDOW_ENDS || i == times - 1) stream((i % 16 + 1) * count), pass(1, 1))
  CALL("barrier sync", meet())
  CALL("allocation", meet(), meet())
  CALL("all-reduce reduce-scatter", sum(1, 1))
  CALL("reduce", sum(me != ROOT, me == ROOT))
  CALL("scan", sum(!me, me))
  CALL("broadcast", pass(ROOT, count))
  CALL("gather scatter", pass(ROOT, count), copy(dest + count, source + count, me == ROOT ? count : 0))
  CALL("send-recv", trade(source, count, dest, count))
  CALL("all-gather collect all-to-all strided-all-to-all", trade(source, count, dest, count), copy(dest + count, source + count, count))
  return 0;
}

int main(int argc, char **words) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0), ends[2] = {socket(AF_INET, SOCK_STREAM, 0)}, on = 1;
  struct sockaddr *at = (struct sockaddr *)&address;
  expect(!bind(listener, at, length) && !listen(listener, 1) && !getsockname(listener, at, &length), "listening");
  expect(!connect(ends[0], at, length) && (ends[1] = accept(listener, NULL, NULL)) >= 0, "connecting");
  become_two();
  peer = ends[me], close(ends[!me]);
  setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(peer, IPPROTO_TCP, TCP_CONGESTION, "reno", 4); /* No pacing, as farside within one host. */
  if (argc > 4) measure(words, aligned_alloc(4096, room(words)), aligned_alloc(4096, room(words)));
  wait(NULL);
  return 0;
}
