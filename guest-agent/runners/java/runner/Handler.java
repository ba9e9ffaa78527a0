package oncevm.runner;

import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.lang.reflect.Method;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;

/** Calls a function's entrypoint with JSON, and makes JSON of what it returns. */
final class Handler {
    private static final String INPUTS = "/run/oncevm/job/inputs";
    private static final String RESULT = "/run/oncevm/job/result";

    private Handler() {}

    static void callWithFiles(Class<?> type, String entrypoint) throws Throwable {
        String inputs;
        try (var file = new FileInputStream(INPUTS)) {
            inputs = new String(file.readAllBytes(), StandardCharsets.UTF_8);
        }
        String result = call(type, entrypoint, inputs);
        try (var file = new FileOutputStream(RESULT)) {
            file.write(result.getBytes(StandardCharsets.UTF_8));
        }
    }

    static String call(Class<?> type, String entrypoint, String inputs) throws Throwable {
        Method method = find(type, entrypoint);
        Object argument =
                method.getParameterCount() == 0 ? null : Inputs.read(inputs, method.getGenericParameterTypes()[0]);
        Object result = Runner.call(type, method, argument);
        if (result instanceof Future<?> future) {
            try {
                result = future.get();
            } catch (ExecutionException error) {
                throw error.getCause();
            }
        }
        return Result.toJson(result);
    }

    /** Prefers a method that takes the inputs. The compiler has checked that there is one to call. */
    private static Method find(Class<?> type, String entrypoint) throws Refusal {
        Method found = null;
        for (Method method : Methods.named(type, entrypoint)) {
            int count = method.getParameterCount();
            if (count <= 1 && (found == null || count > found.getParameterCount())) {
                found = method;
            } else if (count == 1 && method.getDeclaringClass() == found.getDeclaringClass() && !method.equals(found)) {
                throw new Refusal("MissingHandler", "more than one method named " + entrypoint + " has one parameter");
            }
        }
        return found;
    }
}
