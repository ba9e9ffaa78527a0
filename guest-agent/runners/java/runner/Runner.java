package oncevm.runner;

import java.io.IOException;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.lang.reflect.Constructor;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.Arrays;
import java.util.List;
import java.util.jar.Attributes;
import java.util.jar.JarFile;
import jdk.internal.vm.annotation.Hidden;

/**
 * Runs the jar $ONCEVM_PROGRAM. The arguments are `warm`, or `cold` and the program's own.
 *
 * <p>The program runs on the main thread below hidden frames only, and its exception is thrown on.
 * So the JVM prints it, waits for other threads and exits just as it would for `java -jar`.
 */
final class Runner {
    private Runner() {}

    @Hidden
    public static void main(String[] words) throws Throwable {
        String jar = System.getenv("ONCEVM_PROGRAM");
        String[] args;
        if (words[0].equals("warm")) {
            args = WarmStart.awaitJob(jar);
        } else {
            Agent.readJob();
            args = Arrays.copyOfRange(words, 1, words.length);
        }
        System.setProperty("sun.java.command", (jar + " " + String.join(" ", args)).trim());
        Report.reserveMemory();
        try {
            Attributes manifest = manifest(jar);
            Class<?> type = Class.forName(manifest.getValue("Main-Class"), true, ClassLoader.getSystemClassLoader());
            String entrypoint = manifest.getValue("Oncevm-Entrypoint");
            if (entrypoint == null) {
                callMain(type, args);
            } else {
                Handler.callWithFiles(type, entrypoint);
                Exit.now(0);
            }
        } catch (Refusal refusal) {
            System.err.println(refusal.type + ": " + refusal.getMessage());
            Report.write(refusal.type, refusal.getMessage(), "");
            Exit.now(1);
        } catch (Throwable error) {
            Report.uncaught(error);
            Exit.mainHasThrown();
            throw error;
        }
    }

    static Attributes manifest(String jar) throws IOException {
        try (var file = new JarFile(jar)) {
            return file.getManifest().getMainAttributes();
        }
    }

    @Hidden
    static void callMain(Class<?> type, String[] args) throws Throwable {
        Method main = null;
        for (Method method : Methods.named(type, "main")) {
            var parameters = List.of(method.getParameterTypes());
            if (method.getReturnType() != void.class || Modifier.isPrivate(method.getModifiers())) {
                continue;
            }
            if (parameters.equals(List.of(String[].class))) {
                main = method;
                break;
            }
            if (parameters.isEmpty() && main == null) {
                main = method;
            }
        }
        call(type, main, args);
    }

    /** Passes `argument` if the method has a parameter, and makes an instance if it needs one. */
    @Hidden
    static Object call(Class<?> type, Method method, Object argument) throws Throwable {
        method.setAccessible(true);
        // Unlike reflection, a method handle leaves no frames.
        MethodHandle handle = MethodHandles.lookup().unreflect(method).asFixedArity();
        if (!Modifier.isStatic(method.getModifiers())) {
            handle = handle.bindTo((Object) constructor(type).invokeExact());
        }
        handle = handle.asType(handle.type().generic());
        return method.getParameterCount() == 0 ? (Object) handle.invokeExact() : (Object) handle.invokeExact(argument);
    }

    private static MethodHandle constructor(Class<?> type) throws IllegalAccessException, Refusal {
        try {
            Constructor<?> constructor = type.getDeclaredConstructor();
            constructor.setAccessible(true);
            return MethodHandles.lookup().unreflectConstructor(constructor).asType(MethodType.genericMethodType(0));
        } catch (NoSuchMethodException error) {
            String problem = " needs a constructor without parameters, or its method must be static";
            throw new Refusal("MissingConstructor", type.getName() + problem);
        }
    }
}
