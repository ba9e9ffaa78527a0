package oncevm.compiler;

import com.sun.source.tree.ClassTree;
import com.sun.source.util.JavacTask;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.Writer;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileVisitResult;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.SimpleFileVisitor;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import javax.tools.FileObject;
import javax.tools.ForwardingJavaFileManager;
import javax.tools.JavaCompiler;
import javax.tools.JavaFileObject;
import javax.tools.JavaFileObject.Kind;
import javax.tools.SimpleJavaFileObject;
import javax.tools.StandardJavaFileManager;
import javax.tools.StandardLocation;

/**
 * Shows javac the job's sources and jars, and keeps its output in memory.
 *
 * <p>A source is found by the classes that it declares, whatever its name and directory. It is
 * compiled only if the program uses one of them.
 */
final class Workspace extends ForwardingJavaFileManager<StandardJavaFileManager> {
    private static final Path GSON = Path.of("/usr/share/java/gson.jar");
    private static final Path HERE = Path.of("");

    private final Path main;
    private final List<Path> libraries = new ArrayList<>(List.of(GSON, HERE.toAbsolutePath()));
    private final Map<String, List<JavaFileObject>> sourcesByPackage = new HashMap<>();
    private final Map<String, ByteArrayOutputStream> classes = new TreeMap<>();

    Workspace(JavaCompiler javac, Path main) throws IOException {
        super(javac.getStandardFileManager(null, null, StandardCharsets.UTF_8));
        this.main = main;
        for (Path path : files()) {
            if (path.toString().endsWith(".jar")) {
                libraries.add(path.toAbsolutePath());
            } else if (path.toString().endsWith(".java") && !path.equals(main)) {
                index(javac, path);
            }
        }
        fileManager.setLocationFromPaths(StandardLocation.CLASS_PATH, libraries);
        fileManager.setLocationFromPaths(StandardLocation.SOURCE_PATH, List.of());
    }

    JavaFileObject mainSource(String text) {
        return new Source(main, text, null);
    }

    /** The class path. */
    List<Path> libraries() {
        return libraries;
    }

    /** What javac has generated, by binary name. */
    Map<String, ByteArrayOutputStream> classes() {
        return classes;
    }

    private static Set<Path> files() throws IOException {
        var files = new TreeSet<Path>();
        Files.walkFileTree(HERE, new SimpleFileVisitor<>() {
            @Override
            public FileVisitResult preVisitDirectory(Path path, BasicFileAttributes attributes) {
                boolean isHidden = path.getFileName().toString().startsWith(".");
                return isHidden ? FileVisitResult.SKIP_SUBTREE : FileVisitResult.CONTINUE;
            }

            @Override
            public FileVisitResult visitFile(Path path, BasicFileAttributes attributes) {
                if (Files.isRegularFile(path) && Files.isReadable(path)) {
                    files.add(path);
                }
                return FileVisitResult.CONTINUE;
            }

            @Override
            public FileVisitResult visitFileFailed(Path path, IOException error) {
                return FileVisitResult.CONTINUE;
            }
        });
        return files;
    }

    private void index(JavaCompiler javac, Path path) throws IOException {
        String text = new String(Files.readAllBytes(path), StandardCharsets.UTF_8);
        var file = List.of(new Source(path, text, null));
        // Its syntax errors matter only if it is used, and are reported then.
        var task = (JavacTask)
                javac.getTask(Writer.nullWriter(), fileManager, _ -> {}, List.of("-proc:none"), null, file);
        var unit = task.parse().iterator().next();
        String name = unit.getPackageName() == null ? "" : unit.getPackageName().toString();
        for (var declaration : unit.getTypeDecls()) {
            if (declaration instanceof ClassTree type) {
                String binaryName = (name.isEmpty() ? "" : name + ".") + type.getSimpleName();
                sourcesByPackage.computeIfAbsent(name, _ -> new ArrayList<>()).add(new Source(path, text, binaryName));
            }
        }
    }

    @Override
    public Iterable<JavaFileObject> list(Location location, String name, Set<Kind> kinds, boolean recurse)
            throws IOException {
        return location == StandardLocation.SOURCE_PATH
                ? sourcesByPackage.getOrDefault(name, List.of())
                : super.list(location, name, kinds, recurse);
    }

    @Override
    public String inferBinaryName(Location location, JavaFileObject file) {
        return file instanceof Source source ? source.binaryName : super.inferBinaryName(location, file);
    }

    @Override
    public JavaFileObject getJavaFileForOutput(Location location, String name, Kind kind, FileObject sibling) {
        return new SimpleJavaFileObject(URI.create("memory:/class"), kind) {
            @Override
            public OutputStream openOutputStream() {
                return classes.compute(name, (_, _) -> new ByteArrayOutputStream());
            }
        };
    }

    private static final class Source extends SimpleJavaFileObject {
        private final Path path;
        private final String text;
        /** The class that it is listed for, if any. */
        private final String binaryName;

        Source(Path path, String text, String binaryName) {
            super(path.toUri(), Kind.SOURCE);
            this.path = path;
            this.text = text;
            this.binaryName = binaryName;
        }

        @Override
        public String getName() {
            return path.toString();
        }

        @Override
        public CharSequence getCharContent(boolean ignoresErrors) {
            return text;
        }

        /** A public class may have any name. */
        @Override
        public boolean isNameCompatible(String name, Kind kind) {
            return kind == Kind.SOURCE && !name.endsWith("-info");
        }
    }
}
