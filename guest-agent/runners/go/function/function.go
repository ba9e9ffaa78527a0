// Package function calls a handler with the job's inputs, and stores its result.
package function

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"runtime/debug"
	"strings"

	"oncevm/crash"
)

const (
	inputsFile    = "/run/oncevm/job/inputs"
	resultFile    = "/run/oncevm/job/result"
	longestReport = 16_000
)

// Call runs a func(T) (U, error) and ends the process. A context may come first, and T, U and the
// error may each be left out.
func Call(handler any) {
	defer reportPanic()
	function := reflect.ValueOf(handler)
	if function.Kind() != reflect.Func || function.IsNil() {
		fail("MissingHandler", fmt.Sprintf("the entrypoint is a %T, not a function", handler), "", 1)
	}
	kind := function.Type()
	results := kind.NumOut()
	canFail := results > 0 && kind.Out(results-1) == reflect.TypeFor[error]()
	if canFail {
		results--
	}
	var arguments []reflect.Value
	if kind.NumIn() > 0 && kind.In(0) == reflect.TypeFor[context.Context]() {
		arguments = append(arguments, reflect.ValueOf(context.Background()))
	}
	if results > 1 || kind.NumIn() > len(arguments)+1 || kind.IsVariadic() {
		fail("MissingHandler", fmt.Sprintf("the entrypoint is a %v, not a func(T) (U, error)", kind), "", 1)
	}
	if kind.NumIn() > len(arguments) {
		arguments = append(arguments, readInputs(kind.In(len(arguments))))
	}

	returned := function.Call(arguments)
	if canFail && !returned[results].IsNil() {
		fail("HandlerError", returned[results].Interface().(error).Error(), "", 1)
	}
	var result any
	if results == 1 {
		result = returned[0].Interface()
	}
	writeResult(result)
	os.Exit(0)
}

func readInputs(kind reflect.Type) reflect.Value {
	inputs := reflect.New(kind)
	text, err := os.ReadFile(inputsFile)
	if err == nil {
		err = json.Unmarshal(text, inputs.Interface())
	}
	if err != nil {
		fail("InvalidInputs", fmt.Sprintf("the inputs do not fit the handler: %v", err), "", 1)
	}
	return inputs.Elem()
}

func writeResult(result any) {
	text, err := json.Marshal(result)
	if err != nil {
		fail("InvalidResult", fmt.Sprintf("the result is not JSON: %v", err), "", 1)
	}
	if err := os.WriteFile(resultFile, text, 0o644); err != nil {
		fail("InvalidResult", fmt.Sprintf("the result cannot be stored: %v", err), "", 1)
	}
}

// reportPanic prints what Go would, without the frames above and below the user's.
func reportPanic() {
	value := recover()
	if value == nil {
		return
	}
	// After its heading, a stack has two lines for each frame.
	lines := strings.SplitAfter(string(debug.Stack()), "\n")
	trace, isUsers := "\n"+lines[0], false
	for i := 1; i+1 < len(lines) && !strings.HasPrefix(lines[i], "oncevm/function.Call"); i += 2 {
		if isUsers && !strings.HasPrefix(lines[i], "reflect.Value.") {
			trace += lines[i] + lines[i+1]
		}
		isUsers = isUsers || strings.HasPrefix(lines[i], "panic(")
	}
	fail("panic", fmt.Sprint(value), trace, 2)
}

func fail(kind, message, stack string, code int) {
	printed := fmt.Sprintf("%s: %s\n%s", kind, message, stack)
	fmt.Fprint(os.Stderr, printed)
	report := map[string]string{"type": kind, "message": shorten(message)}
	if stack != "" {
		report["traceback"] = shorten(printed)
	}
	// The exit code and standard error stand even if the report cannot be made.
	text, _ := json.Marshal(report)
	_ = os.WriteFile(crash.Report, text, 0o644)
	os.Exit(code)
}

func shorten(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), longestReport)], "")
}
