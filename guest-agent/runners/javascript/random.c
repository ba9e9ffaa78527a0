/* An addon that keeps Node's random numbers from repeating in VMs that were copied from one. */

typedef unsigned long size_t;
long getrandom(void *bytes, size_t count, unsigned flags);
void *signal(int number, void (*handler)(int));
int RAND_set_rand_method(const void *method);
int napi_create_external_arraybuffer(void *env, void *data, size_t size, void *, void *, void **);
enum { SIGURG = 23 };

static int fill(unsigned char *bytes, int count) {
    while (count > 0) {
        long filled = getrandom(bytes, count, 0);
        if (filled < 0) return 0;
        bytes += filled;
        count -= filled;
    }
    return 1;
}

static int succeed(void) {
    return 1;
}

/* A RAND_METHOD: seed, bytes, cleanup, add, pseudorand and status. It has no state to copy. */
static void *const from_kernel[] = {succeed, fill, 0, succeed, fill, succeed};

/* Each thread of a sandbox's copy gets SIGURG before it runs on. */
static volatile int signal_count;

static void count_signal(int number) {
    signal_count++;
}

/* The addon's exports are the bytes of that count. A worker thread loads it again. */
void *napi_register_module_v1(void *env, void *exports) {
    static int is_installed;
    if (!is_installed) {
        is_installed = 1;
        RAND_set_rand_method(from_kernel);
        signal(SIGURG, count_signal);
    }
    napi_create_external_arraybuffer(env, (void *)&signal_count, sizeof(int), 0, 0, &exports);
    return exports;
}
