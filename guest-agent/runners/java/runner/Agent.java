package oncevm.runner;

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.FileReader;
import java.io.IOException;
import java.nio.charset.StandardCharsets;

/** The two pipes to the agent. Java has no public way to use a descriptor by its number. */
final class Agent {
    private static final String JOB = "/proc/self/fd/3";
    private static final String READY = "/proc/self/fd/4";

    private static FileOutputStream ready;

    private Agent() {}

    static String readJob() throws IOException {
        try (var job = openJob()) {
            return job.readLine();
        }
    }

    /** The snapshot is taken during this call, and so is a batch's, after `prepareBatch`. */
    static String sayReadyAndReadJob(Runnable prepareBatch) throws IOException {
        try (var job = openJob()) {
            ready = new FileOutputStream(READY);
            ready.write(1);
            String line = job.readLine();
            if (!"batch".equals(line)) {
                return line;
            }
            prepareBatch.run();
            return job.readLine();
        }
    }

    static void announceExit(String line) throws IOException {
        ready.write(line.getBytes(StandardCharsets.UTF_8));
    }

    private static BufferedReader openJob() throws IOException {
        return new BufferedReader(new FileReader(JOB, StandardCharsets.UTF_8));
    }
}
