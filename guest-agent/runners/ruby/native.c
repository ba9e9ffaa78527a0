/* What the Ruby runner cannot do in Ruby. Whoever loads it removes the constant OncevmNative. */

typedef unsigned long VALUE;
void *dlopen(const char *name, int flags);
void *dlsym(void *library, const char *name);
int dlclose(void *library);
void *signal(int number, void (*handler)(int));
int getrusage(int who, long usage[18]);
VALUE rb_int2inum(long number);
VALUE rb_define_module(const char *name);
void rb_define_singleton_method(VALUE owner, const char *name, void *body, int arity);
VALUE rb_block_proc(void);
VALUE rb_ary_new(void);
VALUE rb_proc_call(VALUE proc, VALUE arguments);
VALUE rb_protect(VALUE (*body)(VALUE), VALUE argument, int *state);
void rb_gc_register_mark_object(VALUE object);
int rb_postponed_job_register_one(unsigned flags, void (*job)(void *), void *data);
void rb_gc_writebarrier(VALUE object, VALUE referenced);
/* The start of rb_iseq_t. The body begins with the code's type. */
struct code {
    VALUE flags, wrapper, *body;
};
struct code *rb_iseqw_to_iseq(VALUE code);
void ruby_set_script_name(VALUE name);
enum { SIGURG = 23, RTLD_LAZY = 1, RTLD_NOLOAD = 4 };

static VALUE reseeder;
static volatile int signal_count;
static int handled_count;

static VALUE call(VALUE proc) {
    return rb_proc_call(proc, rb_ary_new());
}

static void reseed_openssl(void) {
    void *library = dlopen("libcrypto.so.3", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    int (*poll)(void) = dlsym(library, "RAND_poll");
    poll();
    dlclose(library);
}

static void reseed(void *unused) {
    int count = signal_count, state;
    if (count == handled_count) return;
    /* A thread that takes over before this one has finished must find the job still due. */
    rb_postponed_job_register_one(0, reseed, 0);
    reseed_openssl();
    rb_protect(call, reseeder, &state);
    handled_count = count;
}

/* Unlike `trap`, which waits for the main thread, this reaches whichever thread runs next. */
static void schedule_reseed(int number) {
    signal_count++;
    rb_postponed_job_register_one(0, reseed, 0);
}

/* Runs the block, and reseeds OpenSSL, after each SIGURG. */
static VALUE on_copy(VALUE self) {
    rb_gc_register_mark_object(reseeder = rb_block_proc());
    signal(SIGURG, schedule_reseed);
    return self;
}

/* Sets $0 and Process.argv0 as the interpreter does. */
static VALUE set_script_name(VALUE self, VALUE name) {
    ruby_set_script_name(name);
    return self;
}

/* Gives a compiled file the type and the parent of a main program, whose local variables are in
   TOPLEVEL_BINDING. YJIT would otherwise look for them on the stack. */
static VALUE make_main(VALUE self, VALUE file, VALUE program) {
    struct code *code = rb_iseqw_to_iseq(file), *model = rb_iseqw_to_iseq(program);
    /* `parent_iseq` comes just before `local_iseq`, which in a main program is that program. */
    int parent = 0;
    while (model->body[parent + 1] != (VALUE)model) parent++;
    *(int *)code->body = *(int *)model->body;
    code->body[parent] = model->body[parent];
    rb_gc_writebarrier((VALUE)code, code->body[parent]);
    return file;
}

/* The largest resident set so far. It follows the two times in `struct rusage`. */
static VALUE peak_kib(VALUE self) {
    long usage[18] = {0};
    getrusage(0, usage);
    return rb_int2inum(usage[4]);
}

void Init_native(void) {
    VALUE module = rb_define_module("OncevmNative");
    rb_define_singleton_method(module, "on_copy", on_copy, 0);
    rb_define_singleton_method(module, "peak_kib", peak_kib, 0);
    rb_define_singleton_method(module, "set_script_name", set_script_name, 1);
    rb_define_singleton_method(module, "make_main", make_main, 2);
}
