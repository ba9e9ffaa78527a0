package oncevm.runner;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Path;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HexFormat;
import java.util.List;
import java.util.jar.JarFile;

/** Warms the JVM up, waits for the job, and makes the JVM look as if it had been started for that. */
final class WarmStart {
    private static final String SAMPLE = "/usr/local/lib/oncevm/sample.jar";
    private static final String SAMPLE_INPUTS =
            "{\"name\": \"a\", \"count\": 1, \"size\": \"SMALL\", \"parts\": [1], \"day\": \"2024-01-01\"}";
    private static final String SAMPLE_JOB = "{\"seed\": \"" + "0".repeat(64) + "\", \"args\": [\"a\"]}";

    private static boolean isOnClassPath;

    private WarmStart() {}

    /** Returns the program's arguments. */
    static String[] awaitJob(String jar) throws Throwable {
        Internals internals = Internals.ofThisJvm();
        if (internals == null) {
            System.exit(runCold(jar, arguments(parse(Agent.sayReadyAndReadJob(() -> {})))));
        }
        warmUp();
        Exit.announceThrough(internals);
        apply(internals, parse(SAMPLE_JOB));
        // It is there already, so this only links the call.
        internals.addToClassPath(System.getProperty("java.class.path"));
        // So that the program has the whole young generation.
        System.gc();

        String[] args = apply(internals, parse(Agent.sayReadyAndReadJob(() -> preload(internals, jar))));
        if (!isOnClassPath) {
            internals.addToClassPath(jar);
        }
        System.setProperty("java.class.path", jar);
        return args;
    }

    /** Loads the program's classes for all cases of a batch. None is initialized, so none of its code runs. */
    private static void preload(Internals internals, String jar) {
        try (var file = new JarFile(jar)) {
            internals.addToClassPath(jar);
            isOnClassPath = true;
            for (var entry : Collections.list(file.entries())) {
                if (entry.getName().endsWith(".class")) {
                    String name = entry.getName().replaceFirst("\\.class$", "").replace('/', '.');
                    Class.forName(name, false, ClassLoader.getSystemClassLoader());
                }
            }
        } catch (Throwable _) {
            // Each case then meets the same error, and reports it.
        }
    }

    private static void warmUp() throws Throwable {
        Runner.manifest(SAMPLE);
        try (var loader = new URLClassLoader(new URL[] {Path.of(SAMPLE).toUri().toURL()})) {
            Class<?> sample = Class.forName("Sample", true, loader);
            Runner.callMain(sample, new String[0]);
            Handler.call(sample, "handler", SAMPLE_INPUTS);
            Class<?> compact = Class.forName("Sample$Compact", true, loader);
            Runner.callMain(compact, new String[0]);
            Handler.call(compact, "handler", SAMPLE_INPUTS);
            Handler.call(compact, "twice", "1");
        }
        // This loads the provider. It has no state until something is drawn from it.
        new SecureRandom();
        Report.reserveMemory();
    }

    private static JsonObject parse(String line) {
        return JsonParser.parseString(line).getAsJsonObject();
    }

    /** The environment is never changed: a job that sets a variable starts cold. */
    private static String[] apply(Internals internals, JsonObject job) throws Throwable {
        internals.reseed(HexFormat.of().parseHex(job.get("seed").getAsString()));
        if (job.has("assertions")) {
            ClassLoader.getSystemClassLoader().setDefaultAssertionStatus(true);
        }
        return arguments(job);
    }

    private static String[] arguments(JsonObject job) {
        var args = job.getAsJsonArray("args");
        var strings = new String[args.size()];
        for (int i = 0; i < strings.length; i++) {
            strings[i] = args.get(i).getAsString();
        }
        return strings;
    }

    /** Returns the exit code. */
    private static int runCold(String jar, String[] args) throws IOException, InterruptedException {
        // A cold runner reads a job too, which it ignores.
        var command = new ArrayList<>(List.of("sh", "-c", "exec sh /run/oncevm/runner/run.sh \"$@\" 3</dev/null", jar));
        command.addAll(List.of(args));
        return new ProcessBuilder(command).inheritIO().start().waitFor();
    }
}
