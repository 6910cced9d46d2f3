// SPDX-License-Identifier: MIT OR Apache-2.0

// Usage: service ROUNDS
//
// Does what a service does, in several goroutines: it encodes and decodes JSON, collects garbage, and
// calls a C library that calls back.
package main

/*
#include <stdio.h>
#include <stdlib.h>

extern int compare(void *, void *);

__attribute__((unused)) static void sort_and_print(long *numbers, int count)
{
	char text[64];

	qsort(numbers, 200, sizeof(*numbers), (int (*)(const void *, const void *))compare);
	while (count--)
		snprintf(text, sizeof(text), "%f", numbers[count] / 977.0);
}
*/
import "C"

import (
	"encoding/json"
	"os"
	"strconv"
	"sync"
	"unsafe"
)

//export compare
func compare(a, b unsafe.Pointer) C.int {
	return C.int(*(*C.long)(a) - *(*C.long)(b))
}

func serve(seed int) {
	numbers, records := make([]C.long, 300), map[string]any{}
	for index := range numbers {
		numbers[index] = C.long((seed + index) * 2654435761 % 1000003)
		records[strconv.Itoa(index)] = []any{numbers[index], "text", map[string]int{"seed": seed}}
	}
	text, _ := json.Marshal(records)
	if json.Unmarshal(text, &records) != nil {
		os.Exit(1)
	}
	C.sort_and_print(&numbers[0], C.int(len(numbers)))
}

func main() {
	rounds, _ := strconv.Atoi(os.Args[1])
	for round := 0; round < rounds; round++ {
		var group sync.WaitGroup
		for worker := 0; worker < 4; worker++ {
			group.Add(1)
			go func(seed int) {
				defer group.Done()
				serve(seed)
			}(round + worker)
		}
		group.Wait()
	}
}
