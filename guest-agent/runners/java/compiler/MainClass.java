package oncevm.compiler;

import com.sun.source.tree.CompilationUnitTree;
import com.sun.source.util.JavacTask;
import com.sun.source.util.TreePath;
import com.sun.source.util.Trees;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.function.Predicate;
import javax.lang.model.element.ExecutableElement;
import javax.lang.model.element.Modifier;
import javax.lang.model.element.TypeElement;
import javax.lang.model.type.TypeKind;
import javax.lang.model.util.ElementFilter;
import javax.lang.model.util.Elements;

/** Finds the class of a source that has the method to call. */
final class MainClass {
    private final JavacTask task;
    private final Elements elements;
    /** Public top-level classes, then the other top-level ones, then nested ones. */
    private final List<TypeElement> classes = new ArrayList<>();

    MainClass(JavacTask task, CompilationUnitTree unit) {
        this.task = task;
        elements = task.getElements();
        for (var declaration : unit.getTypeDecls()) {
            var path = new TreePath(new TreePath(unit), declaration);
            if (Trees.instance(task).getElement(path) instanceof TypeElement type) {
                classes.add(type);
            }
        }
        classes.sort(Comparator.comparing(type -> !type.getModifiers().contains(Modifier.PUBLIC)));
        for (int i = 0; i < classes.size(); i++) {
            classes.addAll(ElementFilter.typesIn(classes.get(i).getEnclosedElements()));
        }
    }

    /** Returns its binary name. An empty entrypoint stands for a script's `main`. */
    String find(String entrypoint) throws Failure {
        if (entrypoint.isEmpty()) {
            String problem = "a script needs a class with a method main; to call a function, give inputs";
            return first(this::isMain, new Failure("MissingMain", problem));
        }
        String problem = "no class has a method named " + entrypoint + " with at most one parameter";
        return first(
                method -> method.getSimpleName().contentEquals(entrypoint) && method.getParameters().size() <= 1,
                new Failure("MissingHandler", problem));
    }

    private String first(Predicate<ExecutableElement> isWanted, Failure otherwise) throws Failure {
        for (TypeElement type : classes) {
            boolean isAbstract = type.getModifiers().contains(Modifier.ABSTRACT);
            for (ExecutableElement method : ElementFilter.methodsIn(elements.getAllMembers(type))) {
                if (isWanted.test(method) && (!isAbstract || method.getModifiers().contains(Modifier.STATIC))) {
                    return elements.getBinaryName(type).toString();
                }
            }
        }
        throw otherwise;
    }

    private boolean isMain(ExecutableElement method) {
        if (!method.getSimpleName().contentEquals("main")
                || method.getReturnType().getKind() != TypeKind.VOID
                || method.getModifiers().contains(Modifier.PRIVATE)) {
            return false;
        }
        var types = task.getTypes();
        var strings = types.getArrayType(elements.getTypeElement("java.lang.String").asType());
        var parameters = method.getParameters();
        return parameters.isEmpty()
                || (parameters.size() == 1 && types.isSameType(parameters.getFirst().asType(), strings));
    }
}
