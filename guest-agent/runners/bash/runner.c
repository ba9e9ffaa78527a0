/* The bash runner: a preloaded library that waits for the job just before bash's `main`.

   The process exists, and its libraries and locale are loaded, before the snapshot. Bash then starts
   as it always does, with the job's arguments and environment, so it has no state to correct. */

typedef unsigned long size_t;
typedef int (*main_function)(int, char **, char **);
extern char **environ;
void *dlsym(void *library, const char *name);
long read(int descriptor, void *buffer, size_t size);
long write(int descriptor, const void *buffer, size_t size);
int close(int descriptor);
void _exit(int status);
void *malloc(size_t size);
void *realloc(void *block, size_t size);
void free(void *block);
int mallopt(int option, int value);
int asprintf(char **text, const char *format, ...);
int dprintf(int descriptor, const char *format, ...);
int strcmp(const char *, const char *);
int strncmp(const char *, const char *, size_t size);
size_t strlen(const char *text);
size_t strcspn(const char *text, const char *stops);
char *strchr(const char *text, int character);
unsigned long strtoul(const char *text, char **end, int base);
char *setlocale(int category, const char *name);
size_t mbstowcs(int *wide, const char *text, size_t size);
void remember_answers(void);
void forget_answers(void);
int dup2(int descriptor, int number);
long syscall(long number, ...);
#define RTLD_DEFAULT ((void *)0)
#define RTLD_NEXT ((void *)-1)
enum { JOB_FD = 3, READY_FD = 4, LC_ALL = 6, M_TRIM_THRESHOLD = -1 };
enum { SYS_GETPGRP = 111, SCRIPT_FD = 255 };
enum { LINE_BYTES = 4096, SPARE_HEAP_BYTES = 120 << 10 };

/* It ends with a null pointer, unless it is empty. */
struct list {
    char **items;
    int count;
};

struct job {
    struct list args, env;
    char *seed, *source, *entrypoint;
};

static main_function bash_main;
static struct job job;
/* The part of the job's line that is still to be parsed. The host wrote it, so it is valid. */
static char *rest;

static void append(struct list *list, char *item) {
    list->items = realloc(list->items, (list->count + 2) * sizeof item);
    list->items[list->count++] = item;
    list->items[list->count] = 0;
}

static void append_variable(struct list *list, const char *name, const char *value) {
    char *variable;
    asprintf(&variable, "%s=%s", name, value);
    append(list, variable);
}

static char *after_prefix(char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) ? 0 : text + strlen(prefix);
}

/* The host uses \u only for control characters. */
static char parse_escape(void) {
    char letter = *rest++, digits[5] = {0}, *found = strchr("b\bf\fn\nr\rt\t", letter);
    if (letter != 'u') return found ? found[1] : letter;
    for (int i = 0; i < 4; i++) digits[i] = *rest++;
    return strtoul(digits, 0, 16);
}

/* Decodes the string in place. */
static char *parse_string(void) {
    char *start = ++rest, *end = start, next;
    while ((next = *rest++) != '"') *end++ = next == '\\' ? parse_escape() : next;
    *end = 0;
    return start;
}

/* Moves to the next item of an array or an object, or else past its end. */
static int has_item(void) {
    while (*rest == ',' || *rest == ':' || *rest == ' ') rest++;
    if (*rest != ']' && *rest != '}') return 1;
    rest++;
    return 0;
}

/* Returns a string, and skips any other value. */
static char *parse_value(void) {
    has_item();
    if (*rest == '"') return parse_string();
    if (*rest == '[' || *rest == '{') {
        for (rest++; has_item();) parse_value();
    } else {
        rest += strcspn(rest, ",]}");
    }
    return 0;
}

static void parse_field(const char *name) {
    has_item();
    if (!strcmp(name, "args")) {
        for (rest++; has_item();) append(&job.args, parse_value());
    } else if (!strcmp(name, "env") && *rest == '{') {
        for (rest++; has_item();) {
            char *variable = parse_value();
            append_variable(&job.env, variable, parse_value());
        }
    } else {
        char *value = parse_value();
        if (!strcmp(name, "seed")) job.seed = value;
        if (!strcmp(name, "source")) job.source = value;
        if (!strcmp(name, "entrypoint")) job.entrypoint = value;
    }
}

static void receive_job(void) {
    size_t size = 0, capacity = LINE_BYTES;
    char *line = malloc(capacity);
    write(READY_FD, ".", 1);
    close(READY_FD);
    do {
        if (size == capacity) line = realloc(line, capacity *= 2);
        long count = read(JOB_FD, line + size, capacity - size);
        if (count <= 0) _exit(1);
        size += count;
    } while (line[size - 1] != '\n');
    close(JOB_FD);
    for (rest = line + 1; has_item();) parse_field(parse_value());
}

static void warm_up(void) {
    int wide[2];
    /* glibc keeps a locale that was once set, and its character set's converters. */
    setlocale(LC_ALL, "");
    mbstowcs(wide, "é", 2);
    setlocale(LC_ALL, "C");
    remember_answers();
    /* This makes room for the script's descriptor in the kernel's table. */
    close(dup2(0, SCRIPT_FD));
    /* The agent maps the heap's free pages, so bash finds them ready. */
    mallopt(M_TRIM_THRESHOLD, 4 * SPARE_HEAP_BYTES);
    free(malloc(SPARE_HEAP_BYTES));
}

/* Without what the recipe added to start this runner. This library is the first in LD_PRELOAD. */
static struct list own_environment(void) {
    struct list env = {0};
    for (char **variable = environ; *variable; variable++) {
        char *libraries = after_prefix(*variable, "LD_PRELOAD=");
        if (libraries) {
            char *others = strchr(libraries, ':');
            if (others) append_variable(&env, "LD_PRELOAD", others + 1);
        } else if (!after_prefix(*variable, "ONCEVM_RUNNER=")) {
            append(&env, *variable);
        }
    }
    return env;
}

static int is_warm(void) {
    for (char **variable = environ; *variable; variable++) {
        if (!strcmp(*variable, "ONCEVM_RUNNER=warm")) return 1;
    }
    return 0;
}

/* The command line that a cold start would have had. */
static struct list job_command(char **words) {
    struct list command = {0};
    char *source = job.source;
    for (; *words; words++) {
        int is_source = source && !strcmp(*words, "main.sh");
        append(&command, is_source ? source : *words);
        if (is_source) source = 0;
    }
    if (source) {
        dprintf(2, "oncevm: with runner.takes_source, main.sh must be a word of the command\n");
        _exit(127);
    }
    for (int i = 0; i < job.args.count; i++) append(&command, job.args.items[i]);
    return command;
}

static int run_job(int count, char **words, char **unused) {
    struct list command = {words, count}, env = own_environment();
    int warm = is_warm();
    if (warm) warm_up();
    receive_job();
    if (warm) command = job_command(words);
    if (job.env.count) env = job.env;
    if (job.entrypoint) append_variable(&env, "ONCEVM_ENTRYPOINT", job.entrypoint);
    environ = env.items;
    return bash_main(command.count, command.items, environ);
}

/* Bash calls this as it starts, after it has seeded $RANDOM from the clock. That seed would be the
   same in two runs of a million. */
int getpgrp(void) {
    forget_answers();
    if (job.seed) {
        void (*seed_random)(unsigned long) = dlsym(RTLD_DEFAULT, "sbrand");
        job.seed[8] = 0;
        if (seed_random) seed_random(strtoul(job.seed, 0, 16));
        job.seed = 0;
    }
    return syscall(SYS_GETPGRP);
}

int __libc_start_main(main_function main, int count, char **words, void *init, void *fini,
                      void *loader_fini, void *stack_end) {
    int (*start)(main_function, int, char **, void *, void *, void *, void *) =
        dlsym(RTLD_NEXT, "__libc_start_main");
    bash_main = main;
    return start(run_job, count, words, init, fini, loader_fini, stack_end);
}
