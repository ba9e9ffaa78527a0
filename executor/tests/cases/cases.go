// Ordinary code that has broken other sandboxes. The first argument chooses the case.
package main

import (
	"bytes"
	"fmt"
	"io"
	"math/rand"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	switch os.Args[1] {
	case "alternate":
		for range 20 {
			fmt.Print(strings.Repeat("o", 50_000))
			fmt.Fprint(os.Stderr, strings.Repeat("e", 50_000))
		}
	case "write":
		fmt.Print(strings.Repeat("x", must(strconv.Atoi(os.Args[2]))))
	case "sleep":
		fmt.Println("early")
		time.Sleep(1000 * time.Second)
	case "coffee":
		fmt.Print(strings.Repeat("☕", 100_000))
	case "bytes":
		fmt.Print("a\xff\x00b")
	case "complain":
		fmt.Fprintln(os.Stderr, "warning")
	case "count":
		fmt.Println(len(bytes.Runes(must(io.ReadAll(os.Stdin)))))
	case "background":
		child := exec.Command("sleep", "1000")
		child.Stdout = os.Stdout
		must(0, child.Start())
		fmt.Println("hi")
	case "kill":
		must(0, syscall.Kill(os.Getpid(), 15))
		time.Sleep(time.Hour)
	case "exit":
		os.Exit(143)
	case "hog":
		fmt.Println("early")
		for held := [][]byte{}; ; {
			held = append(held, bytes.Repeat([]byte{1}, 10_000_000))
		}
	case "random":
		fmt.Println(rand.Int63())
	case "date":
		fmt.Println(time.Now().Unix())
	case "system":
		defer must(net.Listen("tcp", "localhost:8000")).Close()
		must(net.Dial("tcp", "localhost:8000"))
		must(os.Create(must(os.UserHomeDir()) + "/x"))
		must(0, os.WriteFile("/dev/stderr", must(os.ReadFile("/dev/stdin")), 0))
		fmt.Println(time.Unix(0, 0).In(must(time.LoadLocation("Asia/Tokyo"))).Hour())
	}
}
