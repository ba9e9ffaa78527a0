package oncevm.runner;

/** An error that the runner finds, as opposed to one that the program throws. */
final class Refusal extends Exception {
    private static final long serialVersionUID = 1;

    /** The error's type in the response. */
    final String type;

    Refusal(String type, String message) {
        super(message);
        this.type = type;
    }
}
