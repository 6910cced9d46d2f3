// SPDX-License-Identifier: MIT OR Apache-2.0

// Usage: chains MILLISECONDS SHAPE...
//
// Spends that long under each of some chains of calls that are hard to unwind.
package main

/*
extern void goBack(void);

__attribute__((noinline, unused)) static void c_spin(void)
{
	for (long left = 1000000; left > 0; left--)
		__asm__ volatile("");
}

__attribute__((noinline, unused)) static void c_outer(int back)
{
	back ? goBack() : c_spin();
	__asm__ volatile("");
}
*/
import "C"

import (
	"os"
	"runtime"
	"strconv"
	"time"
)

type node struct{ left, right *node }

var (
	sink uint64
	tree *node
)

// A leaf without a frame.
//
//go:noinline
func spin(x uint64) uint64 {
	for i := 0; i < 1000000; i++ {
		x = x*31 + 7
	}
	return x
}

//go:noinline
func leaf() { sink = spin(sink) }

//go:noinline
func intoC() { C.c_outer(0) }

//go:noinline
func andBack() { C.c_outer(1) }

//export goBack
//go:noinline
func goBack() { leaf() }

func grow(depth int) *node {
	if depth == 0 {
		return nil
	}
	return &node{grow(depth - 1), grow(depth - 1)}
}

// The collector does its work on the system stack.
func collect() {
	tree = grow(14)
	runtime.GC()
}

func main() {
	shapes := map[string]func(){"leaf": leaf, "c": intoC, "back": andBack, "collect": collect}
	each, _ := strconv.Atoi(os.Args[1])
	for _, name := range os.Args[2:] {
		for start := time.Now(); time.Since(start).Milliseconds() < int64(each); {
			shapes[name]()
		}
	}
}
