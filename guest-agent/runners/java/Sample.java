import java.io.*;
import java.math.*;
import java.time.*;
import java.util.*;
import java.util.function.*;
import java.util.stream.*;

/**
 * What programs commonly do. Both JVMs warm up on it: one compiles it, and the other runs it.
 *
 * <p>It must leave no trace, so it prints nothing, starts no thread, draws no random number, and
 * uses nothing that reads a system property only once: no default time zone or logger, and no
 * future or BigDecimal, which create the common pool.
 */
public class Sample {
    sealed interface Shape permits Circle, Box {}

    record Circle(double radius) implements Shape {}

    record Box(int width, int height) implements Shape {}

    enum Size { SMALL, LARGE }

    record Order(String name, int count, Size size, List<Integer> parts, LocalDate day) {}

    static class Compact {
        void main() {}

        Object handler(Map<String, Object> inputs) {
            return inputs;
        }

        int twice(int n) {
            return 2 * n;
        }
    }

    static double area(Shape shape) {
        return switch (shape) {
            case Circle circle -> Math.PI * circle.radius() * circle.radius();
            case Box(int width, int height) -> width * height;
        };
    }

    static Map<String, Object> handler(Order order) {
        return Map.of("order", order, "shares", new double[] {0.5});
    }

    public static void main(String[] args) throws IOException {
        var out = new PrintStream(new BufferedOutputStream(new ByteArrayOutputStream()), true);
        var words = new ArrayList<String>();
        try (var scanner = new Scanner(new ByteArrayInputStream("2 1.5 one\ntwo\n".getBytes()))) {
            out.printf("%d %.2f %-5s%n", scanner.nextInt(), scanner.nextDouble(), scanner.next());
            words.add(scanner.nextLine());
        }
        var reader = new BufferedReader(new InputStreamReader(new ByteArrayInputStream(new byte[1])));
        words.add(new StringTokenizer(reader.readLine()).nextToken());
        words.addAll(Arrays.asList("a quick  fox".split("\\s+")));
        words.sort(Comparator.comparing(String::length).thenComparing(Comparator.reverseOrder()));

        Map<Integer, List<String>> byLength = words.stream().collect(Collectors.groupingBy(String::length));
        new TreeMap<>(byLength).forEach((length, group) -> out.println(length + ": " + group));
        out.println(words.stream().filter(it -> !it.isEmpty()).map(String::toUpperCase).sorted()
                .collect(Collectors.joining(", ")));
        int[] squares = IntStream.rangeClosed(1, 5).map(n -> n * n).toArray();
        Arrays.sort(squares);
        out.println(Arrays.toString(squares) + Arrays.stream(squares).sum());

        Map<String, Integer> counts = new LinkedHashMap<>();
        for (String word : words) {
            counts.merge(word, 1, Integer::sum);
        }
        Queue<Integer> queue = new PriorityQueue<>(new ArrayDeque<>(new HashSet<>(counts.values())));
        Supplier<Optional<Integer>> first = () -> Optional.ofNullable(queue.poll());
        out.println(first.get().orElse(0));

        for (Shape shape : List.of(new Circle(1), new Box(2, 3))) {
            out.println(shape + " " + area(shape) + shape.equals(new Box(1, 1)) + shape.hashCode());
        }
        out.println(BigInteger.TWO.pow(100) + " " + LocalDate.of(2024, 1, 1).plusDays(1));
        try {
            Integer.parseInt("x");
        } catch (NumberFormatException error) {
            error.printStackTrace(out);
        }
    }
}
