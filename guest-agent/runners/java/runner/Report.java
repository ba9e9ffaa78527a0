package oncevm.runner;

import com.google.gson.stream.JsonWriter;
import java.io.FileWriter;
import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.Set;

/** Writes the error report, which the host reads after a program has failed. */
final class Report {
    private static final String PATH = "/run/oncevm/job/error";
    private static final int MAX_CHARS = 16_000;
    private static final int RESERVE_BYTES = 512 << 10;

    /** Freed to report an OutOfMemoryError, when the program's static fields still fill the heap. */
    private static byte[] reserve;

    private Report() {}

    static void reserveMemory() {
        if (reserve == null) {
            reserve = new byte[RESERVE_BYTES];
        }
    }

    /** Also takes the runner's frames out of `error`. */
    static void uncaught(Throwable error) {
        reserve = null;
        try {
            removeOurFrames(error, Collections.newSetFromMap(new IdentityHashMap<>()));
            var trace = new StringWriter();
            error.printStackTrace(new PrintWriter(trace));
            String message = error.getMessage();
            if (message == null) {
                message = error.getCause() == null ? "" : error.getCause().toString();
            }
            write(error.getClass().getName(), message, trace.toString());
        } catch (IOException | RuntimeException | VirtualMachineError _) {
            // The program's own exception must go on, with or without a report.
        }
    }

    static void write(String type, String message, String traceback) throws IOException {
        try (var json = new JsonWriter(new FileWriter(PATH, StandardCharsets.UTF_8))) {
            json.beginObject();
            json.name("type").value(type);
            json.name("message").value(shorten(message));
            json.name("traceback").value(shorten(traceback));
            json.endObject();
        }
    }

    private static String shorten(String text) {
        return text.substring(0, Math.min(text.length(), MAX_CHARS));
    }

    private static void removeOurFrames(Throwable error, Set<Throwable> seen) {
        if (error == null || !seen.add(error)) {
            return;
        }
        StackTraceElement[] frames = error.getStackTrace();
        int end = frames.length;
        while (end > 0 && isOurs(frames[end - 1])) {
            end--;
        }
        error.setStackTrace(Arrays.copyOf(frames, end));
        removeOurFrames(error.getCause(), seen);
        for (Throwable suppressed : error.getSuppressed()) {
            removeOurFrames(suppressed, seen);
        }
    }

    private static boolean isOurs(StackTraceElement frame) {
        // Class.forName runs the static initializer, and an OutOfMemoryError shows hidden frames.
        String name = frame.getClassName();
        return name.startsWith("oncevm.runner.")
                || name.equals("java.lang.Class")
                || name.startsWith("java.lang.invoke.");
    }
}
