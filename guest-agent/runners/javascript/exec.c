/* An addon that replaces Node with another program. Unlike process.execve, it works on Node 20,
   and can keep the agent's descriptors open. */

typedef unsigned long size_t;
void *calloc(size_t count, size_t size);
int execv(const char *path, char **arguments);
int fcntl(int fd, int command, ...);
size_t strlen(const char *text);
int napi_create_function(void *env, const char *name, long length, void *body, void *, void **);
int napi_get_buffer_info(void *env, void *buffer, char **bytes, size_t *size);
int napi_get_cb_info(void *env, void *call, size_t *count, void **arguments, void *, void *);
int napi_get_value_int32(void *env, void *value, int *number);
int napi_throw_error(void *env, const char *code, const char *message);
enum { F_SETFD = 2 };

/* Takes a buffer with the path and the arguments, each ended by NUL, and the last fd to keep. */
static void *exec(void *env, void *call) {
    void *given[2];
    size_t count = 2, size;
    char *text;
    int last_fd;
    napi_get_cb_info(env, call, &count, given, 0, 0);
    napi_get_buffer_info(env, given[0], &text, &size);
    napi_get_value_int32(env, given[1], &last_fd);

    char **words = calloc(size + 1, sizeof *words);
    if (words) {
        for (size_t i = 0, at = 0; at < size; at += strlen(text + at) + 1) words[i++] = text + at;
        for (int fd = 0; fd <= last_fd; fd++) fcntl(fd, F_SETFD, 0);
        execv(words[0], words + 1);
    }
    napi_throw_error(env, 0, "cannot start Node again");
    return 0;
}

void *napi_register_module_v1(void *env, void *exports) {
    napi_create_function(env, "exec", -1, exec, 0, &exports);
    return exports;
}
