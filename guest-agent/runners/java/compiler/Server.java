package oncevm.compiler;

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.concurrent.FutureTask;

/**
 * Keeps javac loaded. A request is four lines: the client's process ID and {@link Compiler}'s
 * arguments. The reply is a line with the exit code.
 */
final class Server {
    private static final Path SAMPLE = Path.of("/usr/local/lib/oncevm/Sample.java");
    private static final int WARM_UP_ROUNDS = 8;
    private static final Duration CLIENT_CHECK_INTERVAL = Duration.ofMillis(200);

    private Server() {}

    public static void main(String[] args) throws Exception {
        for (int round = 0; round < WARM_UP_ROUNDS; round++) {
            Compiler.compile(SAMPLE, round % 2 == 0 ? "" : "handler");
        }
        // So that the first request has the whole young generation.
        System.gc();
        var requests = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        while (true) {
            System.out.println(serve(requests));
        }
    }

    private static int serve(BufferedReader requests) throws Exception {
        Path client = Path.of("/proc", requests.readLine(), "fd/2");
        Path source = Path.of(requests.readLine());
        String entrypoint = requests.readLine();
        Path program = Path.of(requests.readLine());

        var task = new FutureTask<>(() -> Compiler.compile(source, entrypoint));
        Thread worker = Thread.ofPlatform().daemon().start(task);
        boolean isDone;
        do {
            isDone = worker.join(CLIENT_CHECK_INTERVAL);
            // javac cannot be interrupted, and must not outlast a time limit in a sandbox.
            if (!Files.exists(client)) {
                throw new IOException("the client was killed");
            }
        } while (!isDone);
        try (var stderr = new FileOutputStream(client.toFile(), true)) {
            return Compiler.publish(task, program, stderr);
        }
    }
}
