/* Linked into every C and C++ program. It keeps what was printed before a crash or a timeout. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <signal.h>
#include <stdio.h>

#define HAS_PREPARE_CASE
#include "case.c"

static int is_case;

/* Whether the signal came as a write to standard output returned, before its buffer was emptied. */
static int has_just_written(const ucontext_t *context) {
    const greg_t *registers = context->uc_mcontext.gregs;
    /* The `syscall` instruction leaves its return address in RCX. */
    return registers[REG_RCX] == registers[REG_RIP] && registers[REG_RDI] == STDOUT_FILENO;
}

static void flush_and_die(int number, siginfo_t *info, void *context) {
    (void)info;
    if (!has_just_written((const ucontext_t *)context)) {
        fflush_unlocked(stdout);
#ifdef __cplusplus
        /* It has a buffer of its own after sync_with_stdio(false). */
        if (std::cout.rdbuf()) std::cout.rdbuf()->pubsync();
#endif
    }
    syscall(SYS_tkill, syscall(SYS_gettid), number);
}

/* A case's output is buffered as for a pipe. SIGXCPU stands for any time limit. */
static void prepare_case(void) {
    static char input[BUFSIZ], output[BUFSIZ], handler_stack[32 << 10];
    static const int signals[] = {SIGXCPU, SIGSEGV, SIGABRT, SIGFPE, SIGBUS, SIGILL};
    is_case = 1;
    setvbuf(stdin, input, _IOFBF, sizeof input);
    setvbuf(stdout, output, _IOFBF, sizeof output);

    stack_t stack = {handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, NULL);
    static struct sigaction action;
    action.sa_sigaction = flush_and_die;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND | SA_NODEFER;
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) sigaction(signals[i], &action, NULL);
}

/* As at a terminal, since a run's output is streamed. */
__attribute__((constructor(101))) static void buffer_by_line(void) {
    if (!is_case) setvbuf(stdout, NULL, _IOLBF, 0);
}
