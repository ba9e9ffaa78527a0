// Package oncevm calls the host functions that this run was granted.
package oncevm

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
)

// Call sends arguments as JSON, and decodes the function's result into result, which may be nil.
func Call(name string, arguments, result any) error {
	if err := call(name, arguments, result); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func call(name string, arguments, result any) error {
	address := strings.TrimPrefix(os.Getenv("ONCEVM_GATEWAY"), "http://")
	if address == "" {
		return errors.New("this run has no grants")
	}
	if strings.ContainsFunc(name, func(it rune) bool { return it <= ' ' || it > '~' }) {
		return errors.New("that is not a function's name")
	}
	body, err := json.Marshal(arguments)
	if err != nil {
		return err
	}
	gateway, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer gateway.Close()
	_, _ = fmt.Fprintf(gateway, "POST /call/%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s", name, len(body), body)
	// An answer that is cut short is not JSON.
	answer, _ := io.ReadAll(gateway)
	head, text, _ := bytes.Cut(answer, []byte("\r\n\r\n"))
	if bytes.HasPrefix(head, []byte("HTTP/1.1 200")) {
		if result == nil {
			result = new(json.RawMessage)
		}
		return json.Unmarshal(text, result)
	}
	refusal := struct{ Error string }{"the connection to the host broke"}
	_ = json.Unmarshal(text, &refusal)
	return errors.New(refusal.Error)
}
