/* The one program of the tests' tiny image.
 *
 * As a job it prints /answer, or the file that it is given. With "draw FILE" it writes a random
 * number there. With "--vectors" it computes in vector registers until SIGTERM.
 * With "fill MIB" it maps that much memory, and then fills it. It waits for a byte of input after each.
 * As PID 1 it stands in for the agent, and obeys a script of rules:
 * first /script, and then any that a frame brings as "SCRIPT=" and hexadecimal digits.
 * hostile/script.rs writes scripts. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/reboot.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

enum { AT_START = 254, ANY = 255 };
enum { SEND, REPLY, HANG_UP, REBOOT, DIE, SPIN, WORK, FILL, TELL };

/* `length` bytes follow. */
struct __attribute__((packed)) rule {
    uint8_t request, action;
    uint32_t times, length;
};

static uint8_t script[1 << 16], frame[1 << 18], out[1 << 17];
/* The latest tag that was not zero. */
static uint8_t tag[5];
/* The frames that have come, as far as a length of two bytes allows. */
static uint8_t heard[(1 << 14) - 1];
static size_t script_length, tag_length, heard_length;
static int host;

static void put(const void *bytes, size_t length) {
    if (write(host, bytes, length) != (ssize_t)length) exit(1);
}

static void get(void *into, size_t length) {
    if (recv(host, into, length, MSG_WAITALL) != (ssize_t)length) exit(1);
}

/* Zero times is for ever. Many copies go in one write, since system calls are slow here. */
static void repeat(const uint8_t *bytes, size_t length, uint32_t times) {
    size_t copies = 0;
    for (; (copies + 1) * length <= sizeof out && (!times || copies < times); copies++)
        memcpy(out + copies * length, bytes, length);
    while (!times) put(out, copies * length);
    for (; times > copies; times -= copies) put(out, copies * length);
    put(out, times * length);
}

static void reply(const uint8_t *body, size_t length, uint32_t times) {
    static uint8_t whole[1 << 16];
    uint32_t total = tag_length + length;
    memcpy(whole, &total, 4);
    memcpy(whole + 4, tag, tag_length);
    memcpy(whole + 4 + tag_length, body, length);
    repeat(whole, 4 + total, times);
}

/* Time in which the host did not run us shows as a jump of the clock, and is left out. */
static void work(uint32_t milliseconds) {
    struct timespec last, now;
    clock_gettime(CLOCK_MONOTONIC, &last);
    for (long left = milliseconds * 1000000L; left > 0; last = now) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        long step = (now.tv_sec - last.tv_sec) * 1000000000L + now.tv_nsec - last.tv_nsec;
        if (step < 500000) left -= step;
    }
}

static void tell(const uint8_t *kind) {
    static uint8_t body[4 + sizeof heard];
    uint8_t start[] = {kind[0], kind[1], heard_length | 0x80, heard_length >> 7};
    memcpy(mempcpy(body, start, 4), heard, heard_length);
    reply(body, 4 + heard_length, 1);
}

/* Returns whether any rule applied. */
static int obey(uint8_t request) {
    int applied = 0;
    for (size_t at = 0; at < script_length;) {
        const struct rule *rule = (const void *)(script + at);
        const uint8_t *bytes = (const void *)(rule + 1);
        at += sizeof *rule + rule->length;
        if (rule->request != request) continue;
        applied = 1;
        switch (rule->action) {
        case SEND: repeat(bytes, rule->length, rule->times); break;
        case REPLY: reply(bytes, rule->length, rule->times); break;
        case HANG_UP: close(host); pause(); break;
        case REBOOT: reboot(RB_AUTOBOOT); break;
        case DIE: exit(0);
        case SPIN: for (;;) {}
        case WORK: work(rule->times); break;
        case FILL: mmap(0, rule->times << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0); break;
        case TELL: tell(bytes); break;
        }
    }
    return applied;
}

static int digit(uint8_t c) { return c <= '9' ? c - '0' : c - 'a' + 10; }

static void act_as_agent(void) {
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = 1};
    script_length = read(open("/script", O_RDONLY), script, sizeof script);
    host = socket(AF_VSOCK, SOCK_STREAM, 0);
    if (connect(host, (const void *)&address, sizeof address)) exit(1);
    obey(AT_START);
    for (;;) {
        uint32_t length;
        get(&length, 4);
        if (length > sizeof frame) exit(1);
        get(frame, length);
        for (size_t at = 0; at < length && heard_length < sizeof heard; at++) heard[heard_length++] = frame[at];
        const uint8_t *text = memmem(frame, length, "SCRIPT=", 7);
        if (text)
            for (text += 7, script_length = 0; *text != ';'; text += 2)
                script[script_length++] = digit(text[0]) << 4 | digit(text[1]);
        /* A varint tag is followed by the request's kind. */
        size_t kind_at = 1;
        while (frame[kind_at - 1] & 0x80) kind_at++;
        if (frame[0]) memcpy(tag, frame, tag_length = kind_at);
        if (!obey(frame[kind_at]) && frame[0]) obey(ANY);
    }
}

static int draw(const char *path) {
    unsigned long number;
    if (getrandom(&number, sizeof number, 0) != sizeof number) return 1;
    if (dprintf(creat(path, 0644), "%016lx", number) != 16) return 1;
    /* As a warm runner it says that it is ready, and waits for a job. */
    return getenv("ONCEVM_RUNNER") && (write(4, ".", 1) != 1 || read(3, out, 1) != 1);
}

static int fill(size_t mib) {
    size_t words = mib << 17, step = 4096 / sizeof words;
    volatile size_t *memory = mmap(0, mib << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || madvise((void *)memory, mib << 20, MADV_HUGEPAGE)) return 1;
    if (dprintf(1, "mapped\n") < 0 || read(0, out, 1) != 1) return 1;
    for (size_t at = 0; at < words; at += step) memory[at] = at;
    for (size_t at = 0; at < words; at += step)
        if (memory[at] != at) return 1;
    return dprintf(1, "filled\n") < 0 || read(0, out, 1) != 1;
}

static volatile sig_atomic_t is_stopped;
static void stop(int signal) { is_stopped = signal; }

/* The sums stay in registers. They are checked against a count that is in a scalar one. */
#define COMPUTE(isa, bytes)                                                   \
    __attribute__((target(#isa))) static int compute_##isa(void) {            \
        uint32_t __attribute__((vector_size(bytes))) sums = {0}, steps = {0}; \
        uint32_t count = 0;                                                   \
        for (int lane = 0; lane < bytes / 4; lane++) steps[lane] = lane + 1;  \
        dprintf(1, #isa "\n");                                                \
        for (; !is_stopped; count++) {                                        \
            sums += steps;                                                    \
            __asm__ volatile("" : "+v"(sums), "+v"(steps));                   \
        }                                                                     \
        for (int lane = 0; lane < bytes / 4; lane++)                          \
            if (sums[lane] != count * (lane + 1)) return 0;                   \
        return 1;                                                             \
    }
COMPUTE(avx512f, 64)
COMPUTE(avx2, 32)
COMPUTE(sse2, 16)

static int compute(void) {
    signal(SIGTERM, stop);
    int is_right = __builtin_cpu_supports("avx512f") ? compute_avx512f()
                   : __builtin_cpu_supports("avx2")  ? compute_avx2()
                                                     : compute_sse2();
    return puts(is_right ? "right" : "wrong") < 0;
}

int main(int count, char **arguments) {
    if (getpid() == 1) act_as_agent();
    if (count == 2 && !strcmp(arguments[1], "--vectors")) return compute();
    if (count == 3 && !strcmp(arguments[1], "draw")) return draw(arguments[2]);
    if (count == 3 && !strcmp(arguments[1], "fill")) return fill(atol(arguments[2]));
    ssize_t length = read(open(count == 2 ? arguments[1] : "/answer", O_RDONLY), out, sizeof out);
    return length < 0 || write(1, out, length) != length;
}
