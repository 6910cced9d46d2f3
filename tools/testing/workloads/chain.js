// SPDX-License-Identifier: MIT OR Apache-2.0
// Calls a chain of tiny functions, which are mostly prologue and epilogue, for some milliseconds of
// CPU time.

function third(n) { return (n * 31) & 0xffff; }
function second(n) { return third(n) + 2; }
function first(n) { return second(n) + 1; }

function loop() {
  let sum = 0;
  for (let n = 0; n < 10000; n++) sum = first(sum);
  return sum;
}

const start = process.cpuUsage();
while (process.cpuUsage(start).user < 1000 * process.argv[2]) loop();
