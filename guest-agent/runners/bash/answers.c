/* Answers, from before the snapshot, the questions that bash asks about its process as it starts.
   They are nearly half of a short script's system calls. Afterwards each goes to the C library again. */

void *dlsym(void *library, const char *name);
long syscall(long number, ...);
int access(const char *path, int mode);
int __register_atfork(void (*before)(void), void *in_parent, void *in_child, void *library);
#define RTLD_DEFAULT ((void *)0)
#define RTLD_NEXT ((void *)-1)
enum { SIGNAL_COUNT = 32 };

/* glibc's `struct sigaction`. A null handler is the default action. */
struct action {
    void *handler;
    unsigned long mask[16];
    int flags;
    void *restorer;
};

static int is_starting;
static void *account;
static char has_default_action[SIGNAL_COUNT];

#define IDENTITY(name, number) \
    static int known_##name; \
    int name(void) { return is_starting ? known_##name : syscall(number); }
IDENTITY(getpid, 39)
IDENTITY(getuid, 102)
IDENTITY(getgid, 104)
IDENTITY(geteuid, 107)
IDENTITY(getegid, 108)
IDENTITY(getppid, 110)

void *getpwuid(int user) {
    if (is_starting && user == known_getuid) return account;
    void *(*original)(int) = dlsym(RTLD_NEXT, "getpwuid");
    return original(user);
}

/* glibc's would ask for the four IDs again, to find that `access` will do. */
int eaccess(const char *path, int mode) {
    int is_plain = is_starting && known_getuid == known_geteuid && known_getgid == known_getegid;
    if (is_plain) return access(path, mode);
    int (*original)(const char *, int) = dlsym(RTLD_NEXT, "eaccess");
    return original(path, mode);
}

/* glibc's other name for it. Unlike dlsym, it is safe in a signal handler. */
int __sigaction(int signal, const struct action *new, struct action *old);

/* Bash learns a signal's action by setting the default one, and then what it found. */
int sigaction(int signal, const struct action *new, struct action *old) {
    if (is_starting && signal > 0 && signal < SIGNAL_COUNT) {
        if (new && new->handler) has_default_action[signal] = 0;
        if (has_default_action[signal]) {
            if (old) *old = (struct action){0};
            return 0;
        }
    }
    return __sigaction(signal, new, old);
}

void forget_answers(void) {
    is_starting = 0;
}

void remember_answers(void) {
    /* A recipe may have named another shell. */
    if (!dlsym(RTLD_DEFAULT, "shell_version_string")) return;
    __register_atfork(forget_answers, 0, 0, 0);
    known_getpid = getpid();
    known_getuid = getuid();
    known_getgid = getgid();
    known_geteuid = geteuid();
    known_getegid = getegid();
    known_getppid = getppid();
    account = getpwuid(known_getuid);
    for (int signal = 1; signal < SIGNAL_COUNT; signal++) {
        struct action action;
        has_default_action[signal] = !__sigaction(signal, 0, &action) && !action.handler;
    }
    is_starting = 1;
}
