package oncevm.runner;

import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.annotations.SerializedName;
import com.google.gson.stream.JsonWriter;
import java.io.File;
import java.io.IOException;
import java.io.StringWriter;
import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.math.BigDecimal;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.time.Instant;
import java.time.ZonedDateTime;
import java.util.Base64;
import java.util.Collection;
import java.util.Collections;
import java.util.Date;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Writes what a function returned as JSON. Gson's own mapping would silently make null of an
 * anonymous class, and leave out a field that refers to its own object.
 */
final class Result {
    private final JsonWriter json;
    /** The objects that are being written, in which a cycle shows. */
    private final Set<Object> open = Collections.newSetFromMap(new IdentityHashMap<>());

    private Result(JsonWriter json) {
        this.json = json;
    }

    static String toJson(Object value) throws IOException, ReflectiveOperationException, Refusal {
        var text = new StringWriter();
        try {
            new Result(new JsonWriter(text)).write(value);
        } catch (IllegalArgumentException error) {
            throw new Refusal("InvalidResult", "the result is not JSON: " + error.getMessage());
        } catch (StackOverflowError error) {
            throw new Refusal("InvalidResult", "the result is nested too deeply");
        }
        String json = text.toString();
        if (!StandardCharsets.UTF_8.newEncoder().canEncode(json)) {
            throw new Refusal("InvalidResult", "the result has half of a surrogate pair");
        }
        return json;
    }

    private void write(Object value) throws IOException, ReflectiveOperationException {
        String text = value == null ? null : text(value);
        if (value == null || text != null) {
            json.value(text);
            return;
        }
        switch (value) {
            case Boolean truth -> json.value(truth);
            case AtomicBoolean truth -> json.value(truth.get());
            case Number number when isFromJdk(number.getClass()) -> json.value(number);
            case Optional<?> optional -> write(optional.orElse(null));
            case JsonElement element -> new Gson().getAdapter(JsonElement.class).write(json, element);
            default -> {
                if (!open.add(value)) {
                    throw new IllegalArgumentException("it contains itself");
                }
                writeContainer(value);
                open.remove(value);
            }
        }
    }

    /** Null for a value that does not become a string. */
    private static String text(Object value) throws ReflectiveOperationException {
        return switch (value) {
            case CharSequence _, Character _, BigDecimal _, UUID _, URI _, Path _, File _ -> value.toString();
            case Enum<?> constant -> name(constant.getDeclaringClass().getField(constant.name()));
            case byte[] bytes -> Base64.getEncoder().encodeToString(bytes);
            // ISO 8601 has no names for zones.
            case ZonedDateTime time -> time.toOffsetDateTime().toString();
            case Date date -> Instant.ofEpochMilli(date.getTime()).toString();
            default -> value.getClass().getPackageName().equals("java.time") ? value.toString() : null;
        };
    }

    private void writeContainer(Object value) throws IOException, ReflectiveOperationException {
        if (value instanceof Collection<?> collection) {
            writeArray(collection.toArray());
        } else if (value.getClass().isArray()) {
            writeArray(value);
        } else if (value instanceof Map<?, ?> map) {
            writeMap(map);
        } else {
            writeFields(value);
        }
    }

    private void writeArray(Object array) throws IOException, ReflectiveOperationException {
        json.beginArray();
        for (int i = 0; i < Array.getLength(array); i++) {
            write(Array.get(array, i));
        }
        json.endArray();
    }

    private void writeMap(Map<?, ?> map) throws IOException, ReflectiveOperationException {
        var names = new HashSet<String>();
        json.beginObject();
        for (var entry : map.entrySet()) {
            Object key = entry.getKey();
            boolean isLiteral = key == null || key instanceof Number || key instanceof Boolean;
            String name = isLiteral ? String.valueOf(key) : text(key);
            if (name == null) {
                throw new IllegalArgumentException("a " + key.getClass().getName() + " cannot be a key");
            }
            writeMember(names, name, entry.getValue());
        }
        json.endObject();
    }

    private void writeFields(Object value) throws IOException, ReflectiveOperationException {
        var names = new HashSet<String>();
        json.beginObject();
        Class<?> type = value.getClass();
        do {
            if (isFromJdk(type) || type.isHidden()) {
                throw new IllegalArgumentException("a " + value.getClass().getName() + " has no JSON form");
            }
            for (Field field : type.getDeclaredFields()) {
                if ((field.getModifiers() & (Modifier.STATIC | Modifier.TRANSIENT)) == 0 && !field.isSynthetic()) {
                    field.setAccessible(true);
                    writeMember(names, name(field), field.get(value));
                }
            }
            type = type.getSuperclass();
        } while (type != Object.class && type != Record.class);
        json.endObject();
    }

    private void writeMember(Set<String> names, String name, Object value)
            throws IOException, ReflectiveOperationException {
        if (!names.add(name)) {
            throw new IllegalArgumentException("two keys are \"" + name + "\"");
        }
        json.name(name);
        write(value);
    }

    private static boolean isFromJdk(Class<?> type) {
        return type.getModule().isNamed();
    }

    private static String name(Field field) {
        SerializedName name = field.getAnnotation(SerializedName.class);
        return name == null ? field.getName() : name.value();
    }
}
