// Package crash is linked into every program, and copies an uncaught panic to the error report.
package crash

import (
	"os"
	"runtime/debug"
)

// Report is the file that the host reads after a program has failed.
const Report = "/run/oncevm/job/error"

func init() {
	// A program that starts itself again must not add to the first one's report.
	file, err := os.OpenFile(Report, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return
	}
	defer file.Close()
	// Without the copy, the panic is still on standard error.
	_ = debug.SetCrashOutput(file, debug.CrashOptions{})
}
