package oncevm.runner;

import java.io.FileInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;

/**
 * Ends the run. A warm JVM tells the agent its exit code after the last shutdown hook, since it
 * takes as long to exit as a short program takes to run.
 */
final class Exit {
    /** In /proc/self/stat, after the name: the page faults of children that have ended. */
    private static final int CHILD_FAULTS_FIELD = 8;

    private static Internals internals;
    private static volatile int code;
    private static volatile Thread caller;

    private Exit() {}

    static void announceThrough(Internals known) throws Throwable {
        internals = known;
        internals.addLastShutdownHook(Exit::announce);
        line();
    }

    /** The JVM will exit with 1 once its other threads have ended. */
    static void mainHasThrown() {
        code = 1;
    }

    static void now(int status) throws Throwable {
        code = status;
        caller = Thread.currentThread();
        if (internals == null) {
            System.exit(status);
        } else {
            internals.exit(status);
        }
    }

    private static void announce() {
        // Any other thread is here for the program's own System.exit, whose code a hook cannot see.
        Thread thread = Thread.currentThread();
        if (thread != caller && !thread.getName().equals("DestroyJavaVM")) {
            return;
        }
        try {
            String line = line();
            if (line != null) {
                Agent.announceExit(line);
                // This leaves the vCPU to the agent, which ends the VM.
                Thread.sleep(1000);
            }
        } catch (IOException | InterruptedException _) {
            // The agent then sees the real exit.
        }
    }

    /** Null if there were child processes, whose peak memory only the real exit tells. */
    private static String line() throws IOException {
        String stat = read("/proc/self/stat");
        if (!stat.substring(stat.lastIndexOf(')') + 2).split(" ")[CHILD_FAULTS_FIELD].equals("0")) {
            return null;
        }
        String status = read("/proc/self/status");
        int start = status.indexOf("VmHWM:") + "VmHWM:".length();
        return code + " " + status.substring(start, status.indexOf("kB", start)).strip() + "\n";
    }

    private static String read(String path) throws IOException {
        try (var file = new FileInputStream(path)) {
            return new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
        }
    }
}
