/* An addon through which the runner ends at once, on each of Node's three ways out. */

void _exit(int code);
int fcntl(int fd, int command, ...);
int getrusage(int who, long *usage);
int snprintf(char *text, unsigned long size, const char *format, ...);
long write(int fd, const void *bytes, unsigned long count);
unsigned sleep(unsigned seconds);
enum { F_DUPFD_CLOEXEC = 1030, RUSAGE_SELF = 0, RUSAGE_CHILDREN = -1, MAXRSS = 4, USAGE_WORDS = 18 };
int napi_add_env_cleanup_hook(void *env, void (*hook)(void *), void *argument);
int napi_remove_env_cleanup_hook(void *env, void (*hook)(void *), void *argument);
int napi_create_function(void *env, const char *name, long length, void *body, void *, void **);
int napi_get_cb_info(void *env, void *call, long *count, void **arguments, void *, void *);
int napi_get_typedarray_info(void *env, void *array, void *, void *, int **data, void *, void *);
int napi_get_value_int32(void *env, void *value, int *number);
int napi_set_named_property(void *env, void *object, const char *name, void *value);
/* Node-API lacks node::AtExit, so these are from the C++ interface. */
void *current_isolate(void) __asm__("_ZN2v87Isolate10GetCurrentEv");
void *context_of(void *) __asm__("_ZN2v87Isolate17GetCurrentContextEv");
void *node_of(void *) __asm__("_ZN4node21GetCurrentEnvironmentEN2v85LocalINS0_7ContextEEE");
void at_exit(void *node, void (*hook)(void *), void *argument)
    __asm__("_ZN4node6AtExitEPNS_11EnvironmentEPFvPvES2_");

/* The array behind process.exitCode. */
static int *exit_info;
enum { CODE = 1, HAS_CODE = 2 };

/* A copy of the agent's pipe, above the numbers that a program is likely to get. */
static int agent;
enum { READY_FD = 4, AGENT_FD = 63 };

/* Tells the agent, which then need not wait for our threads to end and our files to close. */
static void leave(int code) {
    long own[USAGE_WORDS], children[USAGE_WORDS];
    char line[32];
    getrusage(RUSAGE_SELF, own);
    getrusage(RUSAGE_CHILDREN, children);
    long peak = own[MAXRSS] > children[MAXRSS] ? own[MAXRSS] : children[MAXRSS];
    if (write(agent, line, snprintf(line, sizeof line, "%d %ld\n", code & 255, peak)) > 0) sleep(1);
    _exit(code);
}

static void end(void *default_code) {
    leave(exit_info[HAS_CODE] ? exit_info[CODE] : (long)default_code);
}

static void *argument(void *env, void *call) {
    long count = 1;
    void *value;
    napi_get_cb_info(env, call, &count, &value, 0, 0);
    return value;
}

static void exit_now(void *env, void *call) {
    int code = 0;
    napi_get_value_int32(env, argument(env, call), &code);
    leave(code);
}

static void *exit_at_clean_up(void *env, void *call) {
    napi_get_typedarray_info(env, argument(env, call), 0, 0, &exit_info, 0, 0);
    napi_add_env_cleanup_hook(env, end, 0);
    return 0;
}

static void *cancel(void *env, void *call) {
    napi_remove_env_cleanup_hook(env, end, 0);
    return 0;
}

static void *exit_after_error(void *env, void *call) {
    at_exit(node_of(context_of(current_isolate())), end, (void *)1);
    return 0;
}

static void export(void *env, void *exports, const char *name, void *body) {
    void *function;
    napi_create_function(env, name, -1, body, 0, &function);
    napi_set_named_property(env, exports, name, function);
}

void *napi_register_module_v1(void *env, void *exports) {
    agent = fcntl(READY_FD, F_DUPFD_CLOEXEC, AGENT_FD);
    export(env, exports, "exit", exit_now);
    export(env, exports, "exitAtCleanUp", exit_at_clean_up);
    export(env, exports, "cancel", cancel);
    export(env, exports, "exitAfterError", exit_after_error);
    return exports;
}
