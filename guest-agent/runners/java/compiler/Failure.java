package oncevm.compiler;

/** Why there is no program. */
final class Failure extends Exception {
    private static final long serialVersionUID = 1;

    /** The error's type in the response. */
    final String type;

    final String diagnostics;

    Failure(String type, String message, String diagnostics) {
        super(message);
        this.type = type;
        this.diagnostics = diagnostics;
    }

    Failure(String type, String message) {
        this(type, message, message + "\n");
    }
}
