package oncevm.runner;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles.Lookup;
import java.lang.invoke.MethodType;
import java.lang.invoke.VarHandle;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.Random;
import java.util.SplittableRandom;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import jdk.internal.misc.Unsafe;

/** All that a warm start needs of the JDK's private parts. */
final class Internals {
    /** Another release may have other generators that a warm-up seeds. */
    private static final int KNOWN_RELEASE = 25;

    private static final int LAST_HOOK_SLOT = 9;

    /** What each new generator without a seed takes one from. */
    private final List<AtomicLong> seeders;

    private final Random mathRandom;
    private final VarHandle threadProbe;
    private final VarHandle threadSecondarySeed;
    private final MethodHandle appendToClassPath;
    private final MethodHandle addShutdownHook;
    private final MethodHandle runShutdownHooks;

    /** Null if this JVM is not known. */
    static Internals ofThisJvm() {
        try {
            return Runtime.version().feature() == KNOWN_RELEASE ? new Internals() : null;
        } catch (ReflectiveOperationException | LinkageError error) {
            return null;
        }
    }

    private Internals() throws ReflectiveOperationException {
        // With --add-opens instead, reflection would reach more in a warm JVM than in a cold one.
        Unsafe unsafe = Unsafe.getUnsafe();
        unsafe.ensureClassInitialized(Lookup.class);
        Field field = Lookup.class.getDeclaredField("IMPL_LOOKUP");
        var lookup = (Lookup) unsafe.getReference(unsafe.staticFieldBase(field), unsafe.staticFieldOffset(field));

        seeders = List.of(
                read(lookup, Random.class, "seedUniquifier", AtomicLong.class),
                read(lookup, ThreadLocalRandom.class, "seeder", AtomicLong.class),
                read(lookup, SplittableRandom.class, "defaultGen", AtomicLong.class));
        Class<?> holder = Class.forName("java.lang.Math$RandomNumberGeneratorHolder");
        mathRandom = read(lookup, holder, "randomNumberGenerator", Random.class);
        threadProbe = lookup.findVarHandle(Thread.class, "threadLocalRandomProbe", int.class);
        threadSecondarySeed = lookup.findVarHandle(Thread.class, "threadLocalRandomSecondarySeed", int.class);
        MethodType signature = MethodType.methodType(void.class, String.class);
        appendToClassPath =
                lookup.bind(ClassLoader.getSystemClassLoader(), "appendToClassPathForInstrumentation", signature);
        Class<?> shutdown = Class.forName("java.lang.Shutdown");
        signature = MethodType.methodType(void.class, int.class, boolean.class, Runnable.class);
        addShutdownHook = lookup.findStatic(shutdown, "add", signature);
        runShutdownHooks = lookup.findStatic(shutdown, "shutdown", MethodType.methodType(void.class));
    }

    private static <T> T read(Lookup lookup, Class<?> owner, String name, Class<T> type)
            throws ReflectiveOperationException {
        return type.cast(lookup.findStaticVarHandle(owner, name, type).get());
    }

    /** Takes 32 bytes. The JDK's other generators are first seeded when a program uses them. */
    void reseed(byte[] seed) {
        var words = ByteBuffer.wrap(seed);
        for (AtomicLong seeder : seeders) {
            // Random's is multiplied at each use, so it must be odd.
            seeder.set(words.getLong() | 1);
        }
        mathRandom.setSeed(words.getLong());
        // Zero makes the thread take a new seed.
        threadProbe.set(Thread.currentThread(), 0);
        threadSecondarySeed.set(Thread.currentThread(), 0);
    }

    /** A jar that was on the path from the start would be dropped by any lookup before it existed. */
    void addToClassPath(String jar) throws Throwable {
        appendToClassPath.invokeExact(jar);
    }

    /** It runs after the program's hooks have ended, on the thread that shuts the JVM down. */
    void addLastShutdownHook(Runnable hook) throws Throwable {
        addShutdownHook.invokeExact(LAST_HOOK_SLOT, false, hook);
    }

    /** System.exit would first load the logging framework. */
    void exit(int code) throws Throwable {
        runShutdownHooks.invokeExact();
        Runtime.getRuntime().halt(code);
    }
}
