/* Linked into C, C++ and Rust programs. A batch loads its program once, and each of its cases goes
 * on from here. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { JOB_FD = 3, READY_FD = 4 };

static void prepare_case(void);

static void await_case(void) {
    const char *start = getenv("ONCEVM_CASE");
    if (!start) return;
    int is_warm = *start == 'w';
    unsetenv("ONCEVM_CASE");
    prepare_case();
    if (!is_warm) return;
    char byte = '.';
    /* Many solutions define a `read` or a `write` of their own, which we would then call. */
    if (syscall(SYS_write, READY_FD, &byte, 1L) != 1 || syscall(SYS_close, READY_FD) ||
        syscall(SYS_read, JOB_FD, &byte, 1L) != 1)
        _exit(125);
    syscall(SYS_close, JOB_FD);
}

/* It runs before any constructor of the program, which may read input or draw a random number. */
__attribute__((used, section(".init_array.00000"))) static void (*first)(void) = await_case;

#ifndef HAS_PREPARE_CASE
static void prepare_case(void) {}
#endif
