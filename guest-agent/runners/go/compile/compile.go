// Command compile turns the file that its argument names into $ONCEVM_PROGRAM.
//
// It calls Go's compiler and linker itself. `go build` would first hash the sources of every
// imported package, to learn what the image already knows: that they are all compiled.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	tools      = "/usr/local/lib/oncevm/tools/"
	packageMap = "/usr/local/lib/oncevm/importcfg"
	volumeMap  = "/opt/packages/importcfg"
	reportFile = "/run/oncevm/job/error"
	// A guest has no CPU quota, so a program need not look for one as it starts, nor watch it.
	fixedProcessors = "runtime.godebugDefault=containermaxprocs=0,updatemaxprocs=0"
)

// failure is an error with a type of its own in the response.
type failure struct {
	Type    string `json:"type"`
	Message string `json:"message"`
}

func (f failure) Error() string { return f.Message }

func main() {
	err := build(os.Args[1], os.Getenv("ONCEVM_ENTRYPOINT"), os.Getenv("ONCEVM_PROGRAM"))
	if err == nil {
		return
	}
	var named failure
	if errors.As(err, &named) {
		text, _ := json.Marshal(named)
		_ = os.WriteFile(reportFile, text, 0o644)
	}
	// A tool that failed has printed its own diagnostics.
	if !errors.As(err, new(*exec.ExitError)) {
		fmt.Fprintln(os.Stderr, err)
	}
	os.Exit(1)
}

func build(source, entrypoint, program string) error {
	text, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	text = bytes.TrimPrefix(text, []byte("\uFEFF"))
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, source, text, 0)
	if err != nil {
		return failure{"SyntaxError", err.Error()}
	}
	known, err := os.ReadFile(packageMap)
	if err != nil {
		return err
	}
	// Only a job with packages has this file.
	more, _ := os.ReadFile(volumeMap)
	known = append(known, more...)
	if err := checkImports(file, positions, known); err != nil {
		return err
	}
	glue, err := makeGlue(source, file, entrypoint)
	if err != nil {
		return err
	}

	work, err := os.MkdirTemp("", "compile")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	files := []string{"./" + source, filepath.Join(work, "oncevm.go")}
	err = os.WriteFile(files[1], []byte(glue), 0o644)
	if file.Name.Name != "main" {
		files[0] = filepath.Join(work, source)
		start, end := positions.Position(file.Name.Pos()), positions.Position(file.Name.End())
		renamed := fmt.Sprintf("//line /workspace/%s:1:1\n%smain%s", source, text[:start.Offset], text[end.Offset:])
		err = errors.Join(err, os.WriteFile(files[0], []byte(renamed), 0o644))
	}
	imports := packageMap
	if len(more) > 0 {
		imports = filepath.Join(work, "importcfg")
		err = errors.Join(err, os.WriteFile(imports, known, 0o644))
	}
	if err != nil {
		return err
	}
	archive := filepath.Join(work, "main.a")
	err = run("compile", imports, append([]string{"-p", "main", "-complete", "-dwarf=false", "-pack", "-o", archive}, files...)...)
	if err != nil {
		return err
	}
	return run("link", imports, "-s", "-w", "-X", fixedProcessors, "-buildmode=exe", "-o", program, archive)
}

func checkImports(file *ast.File, positions *token.FileSet, known []byte) error {
	for _, spec := range file.Imports {
		path, _ := strconv.Unquote(spec.Path.Value)
		parts := strings.Split(path, "/")
		isPrivate := slices.Contains(parts, "internal") || parts[0] == "vendor" || strings.HasPrefix(path, "oncevm/")
		if path != "unsafe" && (isPrivate || !bytes.Contains(known, []byte("packagefile "+path+"="))) {
			place := positions.Position(spec.Pos())
			const problem = "%v: package %q is not in the standard library, nor among the job's `packages`"
			return failure{"MissingImport", fmt.Sprintf(problem, place, path)}
		}
	}
	return nil
}

// makeGlue returns the file that is compiled along with the user's.
func makeGlue(source string, file *ast.File, entrypoint string) (string, error) {
	declares := func(name string) bool {
		object := file.Scope.Lookup(name)
		return object != nil && (object.Kind == ast.Fun || object.Kind == ast.Var)
	}
	if entrypoint == "" {
		if file.Name.Name != "main" || !declares("main") {
			return "", failure{"MissingMain", "a script needs package main and func main; to call a function, give inputs"}
		}
		return "package main\nimport _ \"oncevm/crash\"\n", nil
	}
	first, size := utf8.DecodeRuneInString(entrypoint)
	exported := string(unicode.ToUpper(first)) + entrypoint[size:]
	if declares(exported) && (entrypoint == "handler" || !declares(entrypoint)) {
		entrypoint = exported
	}
	if !declares(entrypoint) {
		return "", failure{"MissingHandler", fmt.Sprintf("%s has no function named %s", source, exported)}
	}
	// This file's init is the last, and never returns to the user's own main.
	caller := "main"
	if declares("main") {
		caller = "init"
	}
	const glue = "package main\nimport oncevm_ \"oncevm/function\"\nfunc %s() { oncevm_.Call(%s) }\n"
	return fmt.Sprintf(glue, caller, entrypoint), nil
}

func run(tool, imports string, arguments ...string) error {
	command := exec.Command(tools+tool, append([]string{"-importcfg", imports}, arguments...)...)
	command.Stdout, command.Stderr = os.Stderr, os.Stderr
	// Both tools are short-lived, so collect garbage only when memory gets scarce.
	command.Env = append(os.Environ(), "GOGC=off", "GOMEMLIMIT=256MiB")
	return command.Run()
}
