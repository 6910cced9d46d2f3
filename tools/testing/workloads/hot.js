// SPDX-License-Identifier: MIT OR Apache-2.0
// Spends its time in one compiled function, for the milliseconds that it is given.

function fibonacci(n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

const end = Date.now() + Number(process.argv[2]);
while (Date.now() < end) {
  fibonacci(24);
}
