package oncevm.compiler;

import com.sun.source.tree.CompilationUnitTree;
import com.sun.source.util.JavacTask;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.Writer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.jar.Attributes;
import java.util.jar.JarEntry;
import java.util.jar.JarOutputStream;
import java.util.jar.Manifest;
import java.util.stream.Collectors;
import javax.tools.Diagnostic;
import javax.tools.DiagnosticCollector;
import javax.tools.JavaCompiler;
import javax.tools.JavaFileObject;
import javax.tools.ToolProvider;

/** Turns a source into a jar. The arguments are the source, the entrypoint or "", and the jar. */
final class Compiler {
    private static final Path REPORT = Path.of("/run/oncevm/job/error");
    private static final JavaCompiler JAVAC = ToolProvider.getSystemJavaCompiler();
    // Otherwise each `+` of strings generates code the first time that it runs, in every VM.
    private static final List<String> OPTIONS =
            List.of("-g", "-proc:none", "-Xlint:none", "-Xprefer:source", "-XDstringConcat=inline");
    private static final String NO_MAIN = "compiler.err.implicit.class.does.not.have.main.method";

    private Compiler() {}

    public static void main(String[] args) throws IOException, InterruptedException {
        var task = new FutureTask<>(() -> compile(Path.of(args[0]), args[1]));
        task.run();
        System.exit(publish(task, Path.of(args[2]), System.err));
    }

    /** Writes the jar, or the diagnostics and the error report. Returns the exit code. */
    static int publish(Future<byte[]> jar, Path program, OutputStream stderr)
            throws IOException, InterruptedException {
        try {
            Files.write(program, jar.get());
            return 0;
        } catch (ExecutionException error) {
            Failure failure = error.getCause() instanceof Failure known
                    ? known
                    : new Failure("CompileError", "javac failed: " + error.getCause());
            stderr.write(failure.diagnostics.getBytes(StandardCharsets.UTF_8));
            Files.writeString(REPORT, failure.type + ": " + failure.getMessage() + "\n");
            return 1;
        }
    }

    static byte[] compile(Path source, String entrypoint) throws IOException, Failure {
        String text = new String(Files.readAllBytes(source), StandardCharsets.UTF_8);
        return compile(source, text.startsWith("\uFEFF") ? text.substring(1) : text, entrypoint);
    }

    private static byte[] compile(Path source, String text, String entrypoint) throws IOException, Failure {
        var diagnostics = new DiagnosticCollector<JavaFileObject>();
        try (var files = new Workspace(JAVAC, source)) {
            var task = (JavacTask) JAVAC.getTask(
                    Writer.nullWriter(), files, diagnostics, OPTIONS, null, List.of(files.mainSource(text)));
            CompilationUnitTree unit = task.parse().iterator().next();
            check(diagnostics, "SyntaxError");
            task.analyze();
            if (errors(diagnostics).stream().anyMatch(it -> isMissingMain(it, unit))) {
                // A compact source file must have one, even if only its handler is called.
                if (!entrypoint.isEmpty() && !text.endsWith("\nvoid main() {}")) {
                    return compile(source, text + "\nvoid main() {}", entrypoint);
                }
                check(diagnostics, "MissingMain");
            }
            check(diagnostics, "CompileError");
            String mainClass = new MainClass(task, unit).find(entrypoint);
            task.generate();
            check(diagnostics, "CompileError");
            return jar(manifest(mainClass, entrypoint, files.libraries()), files.classes());
        }
    }

    private static boolean isMissingMain(Diagnostic<? extends JavaFileObject> error, CompilationUnitTree unit) {
        return error.getCode().equals(NO_MAIN) && error.getSource().toUri().equals(unit.getSourceFile().toUri());
    }

    private static List<Diagnostic<? extends JavaFileObject>> errors(DiagnosticCollector<JavaFileObject> all) {
        return all.getDiagnostics().stream().filter(it -> it.getKind() == Diagnostic.Kind.ERROR).toList();
    }

    private static void check(DiagnosticCollector<JavaFileObject> diagnostics, String type) throws Failure {
        var errors = errors(diagnostics);
        if (errors.isEmpty()) {
            return;
        }
        // A misspelled `System.out` has the same code. The text quotes the line.
        var first = errors.getFirst();
        boolean isImport = first.getCode().equals("compiler.err.doesnt.exist") && first.toString().contains("import ");
        String text = errors.stream().map(it -> it + "\n").collect(Collectors.joining());
        throw new Failure(isImport ? "MissingImport" : type, text.substring(0, text.indexOf('\n')), text);
    }

    private static Manifest manifest(String mainClass, String entrypoint, List<Path> libraries) {
        var manifest = new Manifest();
        Attributes attributes = manifest.getMainAttributes();
        attributes.put(Attributes.Name.MANIFEST_VERSION, "1.0");
        attributes.put(Attributes.Name.MAIN_CLASS, mainClass);
        attributes.put(
                Attributes.Name.CLASS_PATH,
                libraries.stream().map(it -> it.toUri().getRawPath()).collect(Collectors.joining(" ")));
        if (!entrypoint.isEmpty()) {
            attributes.putValue("Oncevm-Entrypoint", entrypoint);
        }
        return manifest;
    }

    private static byte[] jar(Manifest manifest, Map<String, ByteArrayOutputStream> classes) throws IOException {
        var bytes = new ByteArrayOutputStream();
        try (var jar = new JarOutputStream(bytes, manifest)) {
            for (var entry : classes.entrySet()) {
                jar.putNextEntry(new JarEntry(entry.getKey().replace('.', '/') + ".class"));
                entry.getValue().writeTo(jar);
            }
        }
        return bytes.toByteArray();
    }
}
