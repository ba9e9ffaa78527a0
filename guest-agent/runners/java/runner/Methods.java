package oncevm.runner;

import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.List;

/** Looks methods up whatever their access. */
final class Methods {
    private Methods() {}

    /** The class's own come first, then inherited ones, which may be listed more than once. */
    static List<Method> named(Class<?> type, String name) {
        var all = new ArrayList<Method>();
        for (Class<?> owner = type; owner != null && owner != Object.class; owner = owner.getSuperclass()) {
            all.addAll(List.of(owner.getDeclaredMethods()));
        }
        // For the default methods of interfaces.
        all.addAll(List.of(type.getMethods()));
        var named = new ArrayList<Method>();
        for (Method method : all) {
            if (method.getName().equals(name) && !method.isBridge()) {
                named.add(method);
            }
        }
        return named;
    }
}
