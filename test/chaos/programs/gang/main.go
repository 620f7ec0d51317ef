// Command gang has the Go programs of the chaos harness: `gang rank`, `gang driver NAME [JOB ROLE]` and
// `gang stranger ADDRESS`. The harness's history.py describes their journal.
package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster"
)

// lastMoments makes the end of a job last long enough for a fault to strike in it.
const lastMoments = 30 * time.Millisecond

var rank, inPlace = number(), os.Getenv("CHAOS_IN_PLACE") != ""

// number counts through both roles.
func number() string {
	n, _ := strconv.Atoi(os.Getenv("RANK"))
	if muster.Role() == "b" {
		first, _ := strconv.Atoi(os.Getenv("CHAOS_SPLIT"))
		n += first
	}
	return strconv.Itoa(n)
}

func attempt() string { return os.Getenv("MUSTER_ATTEMPT") }

func main() {
	muster.Main()
	switch args := append(os.Args, "", ""); args[1] {
	case "rank":
		runRank()
	case "driver":
		drive(args[2], args[3], args[4])
	case "stranger":
		fmt.Println(callWithWrongSecret(args[2]))
	}
}

func note(kind, who string, attempt, text any) {
	journal, err := os.OpenFile("journal", os.O_WRONLY, 0)
	if err != nil {
		panic(err)
	}
	defer journal.Close()
	host, _ := os.Hostname()
	fmt.Fprintf(journal, "%s %s %v %s %.1000s\n", kind, who, attempt, host, strings.Join(strings.Fields(fmt.Sprint(text)), " "))
}

// takeStep prints a rank's numbered line, unless the rank is to crash here.
func takeStep(step int) {
	if step == 0 {
		note("begin", rank, attempt(), os.Getpid())
		daemon := exec.Command("sleep", "600")
		daemon.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		daemon.Start()
	}
	name := fmt.Sprintf("%s.%s.%d", rank, attempt(), step)
	if name == os.Getenv("CHAOS_CRASH") {
		note("crash", rank, attempt(), os.Getpid())
		fmt.Fprintln(os.Stderr, "last words of rank", rank)
		os.Exit(7)
	}
	fmt.Print(name + " " + os.Getenv("CHAOS_FILL"))
	if step == 2 {
		time.Sleep(40 * time.Millisecond) // muster shows the start of a line after 30 ms
	}
	fmt.Println(" " + name)
	note("step", rank, attempt(), step)
}

// pace spares the CPU in a job that goes on for long.
func pace(step, quickSteps int, later time.Duration) {
	if step < quickSteps {
		time.Sleep(5 * time.Millisecond)
	} else {
		time.Sleep(later)
	}
}

func finishing() bool {
	_, err := os.Stat("finish")
	return err == nil
}
