/* A loadable builtin that seeds each $RANDOM from the kernel, unless the script chose a seed.
   The copies of a sandbox then share no state. Bash already makes one system call for each draw. */

/* The start of bash's SHELL_VAR. */
struct variable {
    char *name, *value, *exported;
    struct variable *(*get)(struct variable *);
    struct variable *(*assign)(struct variable *, char *value, long index, char *key);
};
struct variable *find_global_variable(const char *name);
unsigned get_urandom32(void);
void sbrand(unsigned long seed);
int getpid(void);
void *dlopen(const char *name, int flags);
enum { RTLD_LAZY = 1, BUILTIN_ENABLED = 1 };

static struct variable original;
/* A seed does not hold in a subshell, which bash seeds anew. */
static int seeded_process;

static struct variable *get(struct variable *variable) {
    if (!seeded_process || seeded_process != getpid()) sbrand(get_urandom32());
    return original.get(variable);
}

static struct variable *assign(struct variable *variable, char *value, long index, char *key) {
    seeded_process = getpid();
    return original.assign(variable, value, index, key);
}

int oncevm_random_builtin_load(char *name) {
    struct variable *variable = find_global_variable("RANDOM");
    if (!variable || !variable->get || variable->get == get) return 1;
    /* This reference keeps the library loaded after the builtin is deleted. */
    if (!dlopen("/usr/local/lib/oncevm/random.so", RTLD_LAZY)) return 0;
    original.get = variable->get;
    original.assign = variable->assign;
    variable->get = get;
    variable->assign = assign;
    seeded_process = 0;
    return 1;
}

static int do_nothing(void *words) {
    return 0;
}

/* Bash's `struct builtin`. */
struct {
    char *name;
    int (*function)(void *);
    int flags;
    char **long_help, *short_help, *handle;
} oncevm_random_struct = {"oncevm_random", do_nothing, BUILTIN_ENABLED};
