package oncevm.runner;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonElement;
import com.google.gson.JsonParseException;
import com.google.gson.JsonPrimitive;
import com.google.gson.TypeAdapter;
import com.google.gson.TypeAdapterFactory;
import com.google.gson.reflect.TypeToken;
import com.google.gson.stream.JsonReader;
import com.google.gson.stream.JsonToken;
import com.google.gson.stream.JsonWriter;
import java.io.IOException;
import java.lang.reflect.ParameterizedType;
import java.lang.reflect.Type;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.time.Duration;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.MonthDay;
import java.time.OffsetDateTime;
import java.time.OffsetTime;
import java.time.Period;
import java.time.Year;
import java.time.YearMonth;
import java.time.ZoneId;
import java.time.ZoneOffset;
import java.time.ZonedDateTime;
import java.util.Base64;
import java.util.Map;
import java.util.Optional;
import java.util.function.Function;

/** Reads a function's inputs with Gson, and refuses what Gson alone would round or drop. */
final class Inputs implements TypeAdapterFactory {
    private static final Map<Class<?>, Function<String, ?>> PARSERS = Map.ofEntries(
            parser(Duration.class, Duration::parse),
            parser(Instant.class, Instant::parse),
            parser(LocalDate.class, LocalDate::parse),
            parser(LocalDateTime.class, LocalDateTime::parse),
            parser(LocalTime.class, LocalTime::parse),
            parser(MonthDay.class, MonthDay::parse),
            parser(OffsetDateTime.class, OffsetDateTime::parse),
            parser(OffsetTime.class, OffsetTime::parse),
            parser(Period.class, Period::parse),
            parser(Year.class, Year::parse),
            parser(YearMonth.class, YearMonth::parse),
            parser(ZonedDateTime.class, ZonedDateTime::parse),
            parser(ZoneId.class, ZoneId::of),
            parser(ZoneOffset.class, ZoneOffset::of),
            parser(byte[].class, text -> Base64.getDecoder().decode(text)),
            parser(long.class, text -> new BigDecimal(text).longValueExact()),
            parser(Long.class, text -> new BigDecimal(text).longValueExact()),
            parser(short.class, text -> new BigDecimal(text).shortValueExact()),
            parser(Short.class, text -> new BigDecimal(text).shortValueExact()),
            parser(byte.class, text -> new BigDecimal(text).byteValueExact()),
            parser(Byte.class, text -> new BigDecimal(text).byteValueExact()));

    private static final Gson GSON = new GsonBuilder()
            .setObjectToNumberStrategy(Inputs::number)
            .setNumberToNumberStrategy(Inputs::number)
            .registerTypeAdapterFactory(new Inputs())
            .create();

    private Inputs() {}

    static Object read(String json, Type type) throws Refusal {
        try {
            Object value = GSON.fromJson(json, type);
            if (value == null && type instanceof Class<?> plain && plain.isPrimitive()) {
                throw new JsonParseException("null is no " + plain);
            }
            return value;
        } catch (RuntimeException error) {
            throw new Refusal("InvalidInputs", "the inputs do not fit the handler: " + error.getMessage());
        }
    }

    private static <T> Map.Entry<Class<?>, Function<String, ?>> parser(Class<T> type, Function<String, T> parse) {
        return Map.entry(type, parse);
    }

    /** For an `Object` or a `Number`. An integer gets the smallest type that holds it. */
    private static Number number(JsonReader in) throws IOException {
        String text = in.nextString();
        if (text.contains(".") || text.contains("e") || text.contains("E")) {
            return Double.valueOf(text);
        }
        var integer = new BigInteger(text);
        if (integer.bitLength() < Integer.SIZE) {
            return integer.intValue();
        }
        return integer.bitLength() < Long.SIZE ? (Number) integer.longValue() : integer;
    }

    @Override
    public <T> TypeAdapter<T> create(Gson gson, TypeToken<T> token) {
        Class<?> type = token.getRawType();
        if (PARSERS.containsKey(type)) {
            return adapter(in -> PARSERS.get(type).apply(in.nextString()), null);
        }
        if (type == boolean.class || type == Boolean.class) {
            return adapter(JsonReader::nextBoolean, null);
        }
        if (type == Optional.class) {
            Type content = token.getType() instanceof ParameterizedType generic
                    ? generic.getActualTypeArguments()[0]
                    : Object.class;
            return adapter(in -> Optional.of(gson.getAdapter(TypeToken.get(content)).read(in)), Optional.empty());
        }
        if (type.isEnum()) {
            TypeAdapter<T> constants = gson.getDelegateAdapter(this, token);
            return adapter(in -> {
                JsonElement name = new JsonPrimitive(in.nextString());
                return Optional.ofNullable(constants.fromJsonTree(name))
                        .orElseThrow(() -> new JsonParseException(name + " is no " + type.getSimpleName()));
            }, null);
        }
        return null;
    }

    private interface Reader {
        Object read(JsonReader in) throws IOException;
    }

    private static <T> TypeAdapter<T> adapter(Reader reader, Object forNull) {
        return new TypeAdapter<>() {
            @Override
            @SuppressWarnings("unchecked")
            public T read(JsonReader in) throws IOException {
                if (in.peek() == JsonToken.NULL) {
                    in.nextNull();
                    return (T) forNull;
                }
                try {
                    return (T) reader.read(in);
                } catch (RuntimeException error) {
                    throw new JsonParseException(error.getMessage() + " (at " + in.getPreviousPath() + ")");
                }
            }

            @Override
            public void write(JsonWriter out, T value) {
                throw new UnsupportedOperationException("Result writes JSON");
            }
        };
    }
}
